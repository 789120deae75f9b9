#pragma once

#include <cstdint>

namespace tokenferry {

/// Bytes of device memory that a rank holds.
struct MemoryUse {
  /// In the arena and in use.
  std::int64_t live = 0;
  /// In the arena and kept for later calls.
  std::int64_t idle = 0;
  /// Signals, mailbox and staging.
  std::int64_t fixed = 0;
};

}  // namespace tokenferry
