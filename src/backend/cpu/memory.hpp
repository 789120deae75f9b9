#pragma once

#include "backend/mapping.hpp"

namespace tokenferry::cpu {

/// Ordinary memory, aligned to a cache line.
std::shared_ptr<void> allocate(std::int64_t bytes);
std::shared_ptr<Mapping> reserve_shared_memory(std::int64_t bytes);

}  // namespace tokenferry::cpu
