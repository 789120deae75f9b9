// Counts a rank's own choices per expert and per rank, with no exchange.
#pragma once

#include "wire/portable.hpp"

namespace tokenferry::protocol {

struct RoutingCounts {
  Matrix choices;
  int choice_bytes;
  int tokens;
  int top_k;
  int experts;
  int ranks;
  Placement placement;
  int32_t* per_expert;
  int32_t* per_rank;
  std::uint8_t* in_rank;  // [tokens][ranks]

  /// Fills a token's row of `in_rank`, and calls `count` with each expert and with `experts` + each rank.
  /// Ids out of range are left for dispatch to report.
  template <class Count>
  TF_DEVICE void visit(int token, Count count) const {
    std::uint8_t* row = in_rank + int64_t{token} * ranks;
    for (int rank = 0; rank < ranks; ++rank) row[rank] = 0;
    for (int column = 0; column < top_k; ++column) {
      const int64_t expert = choices.integer(token, column, choice_bytes);
      if (expert < 0 || expert >= experts) continue;
      count(static_cast<int>(expert));
      const int rank = placement.rank_of(static_cast<int>(expert));
      if (row[rank] == 0) count(experts + rank);
      row[rank] = 1;
    }
  }

  [[nodiscard]] TF_DEVICE int32_t* counter(int index) const {
    return index < experts ? per_expert + index : per_rank + (index - experts);
  }
};

}  // namespace tokenferry::protocol
