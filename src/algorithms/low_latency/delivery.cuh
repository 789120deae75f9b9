// A token as it reaches one rank: its rows there, and its entries in the small outputs.
#pragma once

#include "algorithms/low_latency/chunk.cuh"
#include "algorithms/low_latency/counts.cuh"
#include "algorithms/low_latency/handshake.cuh"

namespace tokenferry::low_latency {

/// Each lane has a column, and a warp one token or several.
template <bool kByExpert>
struct TokenDelivery {
  static constexpr uint32_t kNone = ~0U;

  uint32_t source;
  uint32_t token;
  uint32_t column;  // At least top-k in a lane that has nothing to write.
  uint32_t weight;
  uint32_t token_row;
  uint32_t local_expert = kNone;  // Unless the column chose this rank.
  uint32_t expert_row = kNone;    // The same, and in the by-token layout.

  [[nodiscard]] TF_DEVICE bool here() const { return local_expert != kNone; }

  /// For a column that chose the rank.
  template <class Sent>
  TF_DEVICE void place_choice(const Counts<Sent>& counts, uint32_t expert, uint32_t first_expert,
                              uint32_t ordinal) {
    local_expert = expert - first_expert;
    if (kByExpert) expert_row = counts.expert_base(source, expert, first_expert) + ordinal;
  }

  /// A warp with one token writes a chunk to this rank's rows. `owns_row` is set in one of the columns that
  /// share each.
  TF_DEVICE void store_here(const Call& call, const Chunk& contents, uint32_t chunk, bool owns_row) const {
    const LowLatency& args = call.low_latency;
    const Target& target = call.header.target;
    if constexpr (kByExpert) {
      contents.store_to_all(args, __ballot_sync(kAllLanes, owns_row && here()),
                            Place::in_output(args.base, target, expert_row, local_expert), chunk);
    } else {
      contents.store(args, Place::in_output(args.base, target, token_row, 0), chunk);
    }
  }

  /// `own_lanes` are those of this lane's token. See OutputWriter for what the entries hold.
  TF_DEVICE void write_entries(const LowLatency& args, std::byte* base, const Target& target,
                               uint32_t own_lanes) const {
    const uint32_t lanes_here = __ballot_sync(kAllLanes, here()) & own_lanes;
    const bool writes = (column < args.top_k) & (lanes_here != 0);
    const auto store = [&](bool wanted, int64_t table, uint32_t index, uint32_t word) {
      ptx::store_word_if(wanted & (table != 0), at<uint32_t>(base, table) + index, word);
    };
    bool leads = lane() == first_lane_of(lanes_here);
    if constexpr (kByExpert) {
      uint32_t twins = 1U << lane();
      if (args.expert_stride != 0) twins = __match_any_sync(kAllLanes, expert_row) & own_lanes;
      leads = here() & (lane() == first_lane_of(twins));
      uint32_t shared_weight = weight;
      if (TF_RARELY(__any_sync(kAllLanes, here() && !leads))) shared_weight = mean_weight(twins, weight);
      store(leads, target.weights, expert_row, shared_weight);
    } else {
      const uint32_t entry = token_row * args.top_k + column;
      const bool wide = target.id_bytes == 8;
      store(writes, target.weights, entry, here() || target.mask_weights == 0 ? weight : 0);
      store(writes, target.ids, wide ? 2 * entry : entry, local_expert);
      store(writes & wide, target.ids, 2 * entry + 1, here() ? 0 : kNone);
    }
    if (!kByExpert && (target.origins | target.sources) == 0) return;
    const uint32_t row = kByExpert ? expert_row : token_row;
    store(leads, target.origins, row, token);
    store(leads, target.origins, target.layout_rows + row, source * 256 + column);
    const uint32_t sources = token_row * (args.top_k + 2);
    const bool last = lanes_here >> lane() == 1;
    store(writes, target.sources, sources + 2 + column, expert_row);
    store(last, target.sources, sources, source * target.source_stride + token);
    store(last, target.sources, sources + 1, source * args.top_k + column);
  }

 private:
  TF_DEVICE_COLD static uint32_t mean_weight(uint32_t twins, uint32_t weight) {
    float sum = 0;
    TF_ROLLED
    for (uint32_t other = 0; other < 32; ++other) {
      const float theirs = __uint_as_float(__shfl_sync(kAllLanes, weight, other));
      if ((twins >> other & 1U) != 0) sum = other == first_lane_of(twins) ? theirs : sum + theirs;
    }
    return __popc(twins) == 1 ? weight : __float_as_uint(sum / static_cast<float>(__popc(twins)));
  }
};

}  // namespace tokenferry::low_latency
