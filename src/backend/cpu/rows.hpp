// Vectorised work on rows. Its arithmetic gives the same bits as the GPU's.
#pragma once

#include <cstdint>
#include <span>

#include "tokenferry/transfer.hpp"
#include "wire/call.hpp"

namespace tokenferry::cpu {

void copy_row(const std::byte* row, std::span<const protocol::RowRef> refs, protocol::Piece piece);

void sum_rows(protocol::Element element, std::span<const protocol::Term> terms, std::byte* out,
              protocol::Piece piece);

void cast_row(const std::byte* row, std::span<const protocol::RowRef> refs, protocol::Piece piece,
              protocol::ScaleType scale_type, std::uint32_t* scales);

}  // namespace tokenferry::cpu
