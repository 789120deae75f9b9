// The choice of an algorithm for a dispatch or a combine.
#pragma once

#include <optional>

#include "comm/call.hpp"
#include "comm/net/context.hpp"

namespace tokenferry::protocol {

enum class Algorithm : std::uint8_t { kThroughput, kLowLatency, kBuffered, kInternode };

const char* name_of(Algorithm algorithm);

/// The same on all ranks. The defaults were measured on Hopper GPUs, with rows of 7168 channels.
struct Thresholds {
  /// A dispatch whose tokens take at most this goes through the mailbox: a second copy of 36 FP8 rows costs
  /// as much as the round trip that it saves.
  int64_t eager_bytes = 256 << 10;
  /// Up to this, the by-expert layout moves every choice: a second stage would cost more than it saves.
  int64_t small_batch_bytes = 2 << 20;
  /// Token bytes per rank in one round. Rounds that stay in L2 lose more to waiting than they gain.
  int64_t round_bytes = 8 << 20;
  /// A combine whose input is outside the arena and takes at most this copies it to the bounce buffer.
  int64_t bounce_bytes = 32 << 20;
  /// Up to this, senders write column-major and swizzled scales to their final places. Each word then takes
  /// 32 bytes of a link, which for 300 FP8 rows costs as much as a kernel that arranges them at the receiver.
  int64_t scattered_scales_bytes = 2 << 20;

  /// The most tokens of a rank in the low-latency algorithm or, across nodes, in the buffered one. 0 turns
  /// those off.
  int64_t decode_tokens = kMaxLowLatencyTokens;
  /// Token bytes up to which a dispatch sends its rows as packets. They are copied twice and are a third
  /// larger, but need neither the counts before them nor a fence behind them. That pays up to 8 FP8 rows.
  /// This is for tokens that go to 8 ranks or more; those that go to fewer get as many times more.
  int64_t tagged_dispatch_bytes = 56 << 10;
  /// The same for a combine whose rows would have to be copied anyway, and for one whose rows lie in the
  /// arena: 8 BF16 rows. The by-expert layout gets half.
  int64_t tagged_combine_bytes = 112 << 10;
  int64_t tagged_arena_bytes = 112 << 10;
};

/// What the host knows beside the call itself.
struct Circumstances {
  const net::NetContext* across_nodes;  // Null on one node.
  bool reachable;  // Peers can reach a dispatch's outputs, or a combine's input, in place.
  bool split;
  bool exact_plan;
  std::optional<int64_t> max_tokens;
  int blocks;                    // The budget.
  int ranks_on_gpu;              // They share its L2.
  int low_latency_shared_bytes;  // The most that those kernels can have, or 0 if they cannot run.
};

/// Returns the algorithm with which this rank begins a call whose operands have been described, and prepares
/// the call for it. No host knows its peers' batches, so the last word is the devices': if a header shows
/// that some rank cannot take part, all fall back from kLowLatency to kThroughput, or from kBuffered to
/// kInternode. A split or mailbox call never does.
Algorithm select_algorithm(Call& call, const Thresholds& thresholds, const Circumstances& known);

/// Whether the words of a row's scales lie apart in a dispatch's output.
inline bool scatters_scales(const Call& call) {
  const ScaleLayout& scales = call.header.target.scales;
  return scales.first != 0 && call.dispatch.format.scale_bytes == 4 && scales.step != 4 &&
         call.header.fingerprint.scale_count != 1;
}

/// The tokens that have a record in a slot of the mailbox.
inline int64_t mailbox_tokens(const Call& call) {
  return call.region.mailbox_slot_bytes / call.in_mailbox.record_bytes;
}

}  // namespace tokenferry::protocol
