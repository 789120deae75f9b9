// Which calls may take the low-latency algorithm, the ways that this rank offers, and their layout.
#include "algorithms/low_latency/select.hpp"

#include <algorithm>
#include <bit>

namespace tokenferry::low_latency {
namespace {

using namespace protocol;

constexpr int kVectorBytes = 16;
constexpr int kPacketBytes = sizeof(Packet);

/// The kernels multiply in 32 bits, and address small tensors with 32 bits too.
constexpr int64_t kLongestStep = 1 << 22;
constexpr int kMostRowBytes = 64 << 10;
constexpr int kMostTokenRows = 1 << 24;

/// From about this many tokens on, rows are marked to leave L2 first.
constexpr uint32_t kStreamedTokens = 32;
/// A combine stays in L2 if the ranks on its GPU have room for at most this many bytes of returned rows.
constexpr int64_t kCachedBytes = 28 << 20;
/// The thresholds of packets are for tokens with this many rows.
constexpr int kUsualRows = 8;

bool is_near(int64_t step) { return step >= 0 && step <= kLongestStep; }
bool is_near(const Matrix& matrix) { return is_near(matrix.row_step) && is_near(matrix.step); }

bool aligned(const Matrix& matrix, int bytes) {
  return is_near(matrix) && (reinterpret_cast<std::uintptr_t>(matrix.data) | matrix.row_step) % bytes == 0;
}

uint32_t logarithm_above(uint32_t value) { return std::bit_width(value - 1); }

/// Ranks compare 64 bits of this, and the throughput algorithm then names what differs.
uint64_t hash_of(const Fingerprint& fingerprint) {
  uint64_t hash = 0;
  for (const uint32_t word : std::bit_cast<std::array<uint32_t, kFingerprintWords>>(fingerprint))
    hash = (hash ^ hash >> 29U ^ word) * 0x9E3779B97F4A7C15U + 1;
  return hash;
}

class Selector {
 public:
  Selector(Call& call, const Thresholds& thresholds, const Circumstances& known, bool split)
      : call_(call),
        layout_(call.low_latency),
        agreed_(call.header.fingerprint),
        thresholds_(thresholds),
        known_(known),
        split_(split),
        tokens_(call.header.tokens),
        room_(packet_room(call.region, call.ranks)),
        shared_end_(BlockState::kOffset + sizeof(BlockState)) {}

  void run() {
    if (!admitted()) return;
    describe_call();
    if (!(agreed_.operation == kCombine ? combine() : dispatch())) return;
    layout_.offers = Offers::of(offers_, known_.blocks, tokens_);
    // A block that falls back needs a buffer for each warp.
    const int fall_back_bytes =
        Scratch::of(call_.ranks, call_.tables.routes).work +
        int{kLowLatencyThreads} / 32 * (token_scratch_bytes(agreed_.top_k) + kLeastBufferBytes);
    layout_.shared_bytes = std::max({shared_end_, fall_back_bytes, kLeastScratchBytes});
  }

 private:
  void describe_call() {
    layout_.base = call_.base;
    layout_.bases = at<uint64_t>(call_.base, call_.region.bases);
    layout_.mask = at<uint32_t>(call_.base, call_.region.mask);
    layout_.packets = call_.region.packets;
    layout_.message_slot_bytes = static_cast<uint32_t>(message_slot_bytes(call_.ranks));
    layout_.row_slot_bytes = static_cast<uint32_t>(room_);
    layout_.rank = call_.rank;
    layout_.ranks = call_.ranks;
    layout_.tokens = tokens_;
    layout_.top_k = agreed_.top_k;
    layout_.by_expert = agreed_.by_expert;
    layout_.follows_balancing = call_.planning.follows_balancing != 0 ? 1 : 0;
    layout_.has_extras = call_.crossed_bytes != nullptr ? 1 : 0;
    layout_.times_waits = call_.wait_cycles != nullptr ? 1 : 0;
    layout_.column_shift = logarithm_above(std::max(agreed_.top_k, 8));
    layout_.x = NearMatrix::of(call_.x);
    layout_.weights = NearMatrix::of(call_.weights);
    layout_.vectors = call_.row_bytes / kVectorBytes;
    layout_.chunk_vectors = kChunkVectors;
    layout_.experts = agreed_.experts;
    layout_.expert_stride = agreed_.expert_stride;
    layout_.first_expert = call_.placement.first_expert(call_.rank);
    layout_.local_experts = call_.placement.experts_on(call_.rank);
    layout_.plan = call_.plan;
    layout_.returns = ReturnLayout::of(call_.tables.routes + 4 * tokens_ * agreed_.top_k, call_.ranks,
                                       agreed_.experts, call_.placement.experts_on(call_.rank));
    const uint64_t hash = hash_of(agreed_);
    layout_.fingerprint_hash[0] = static_cast<uint32_t>(hash);
    layout_.fingerprint_hash[1] = static_cast<uint32_t>(hash >> 32U);
  }

  [[nodiscard]] bool admitted() const {
    const int64_t most_tokens = std::min<int64_t>(thresholds_.decode_tokens, kMaxLowLatencyTokens);
    return known_.across_nodes == nullptr && (split_ || call_.ranks <= kMaxWholeRanks) && room_ > 0 &&
           most_tokens > 0 && tokens_ <= most_tokens && (agreed_.mailbox != 0) == split_ &&
           call_.mask_on_timeout == 0 && agreed_.from_map == 0 &&
           agreed_.by_expert == agreed_.by_expert_plan && agreed_.experts <= kMaxLowLatencyExperts &&
           agreed_.top_k <= kMaxLowLatencyTopK &&
           ceil_div(agreed_.experts, call_.ranks) * int64_t{agreed_.alignment} <= kMaxRows / 2 &&
           agreed_.aux_width == 0 && agreed_.value_width == 0 && call_.row_bytes % kVectorBytes == 0 &&
           aligned(call_.x, kVectorBytes) && is_near(call_.weights) && call_.row_bytes <= kMostRowBytes &&
           call_.region.packet_bytes <= kMaxRows;
  }

  uint32_t take_shared(std::size_t bytes) {
    const int begin = round_up(shared_end_, 16);
    shared_end_ = begin + static_cast<int>(bytes);
    return begin;
  }

  /// The kernels move scales a word at a time.
  [[nodiscard]] bool has_word_scales() const {
    const int bytes = call_.dispatch.format.scale_bytes;
    const Matrix& given = call_.dispatch.scales;
    const ScaleLayout& wanted = call_.header.target.scales;
    if (agreed_.scale_count == 0) return true;
    const int64_t rows =
        call_.header.target.layout_rows + int64_t{kSwizzleRows} * call_.placement.experts_on(call_.rank);
    if (!is_near(given) || agreed_.scale_count > 512 || rows * agreed_.scale_count * bytes > kMaxRows)
      return false;
    if (bytes == 4) return given.data == nullptr || agreed_.scale_count == 1 || given.step >= 4;
    return bytes < 4 && agreed_.scale_count * bytes % 4 == 0 && aligned(given, 4) && given.step == bytes &&
           wanted.step == bytes && (wanted.first | wanted.row_step | wanted.group_gap) % 4 == 0;
  }

  /// The most tokens that pay as packets, if each has this many `rows`.
  [[nodiscard]] int64_t packet_tokens(int64_t threshold, int rows) const {
    return threshold * kUsualRows / std::min(rows, kUsualRows) / call_.row_bytes;
  }

  /// No group can exceed a stride if every rank's tokens fit its share.
  [[nodiscard]] bool fits_packets() const {
    const LowLatencyDispatch& own = layout_.dispatch;
    const int64_t packets =
        kMaxPacketTokens * ((1U << layout_.column_shift) + layout_.chunks.size * kDispatchChunkPackets);
    return layout_.tokens <= 1U << own.source_shift &&
           layout_.tokens << layout_.column_shift <= kLowLatencyThreads &&
           tokens_ <=
               packet_tokens(thresholds_.tagged_dispatch_bytes, std::min(agreed_.top_k, call_.ranks)) &&
           packets * kPacketBytes <= room_ && own.checks_layout == 0 &&
           (agreed_.expert_stride == 0 || tokens_ * call_.ranks <= agreed_.expert_stride);
  }

  /// Without a launch of its own, arranging scales pays from an eighth of the size.
  void select_landing_place() {
    const Target& target = call_.header.target;
    LowLatencyDispatch& own = layout_.dispatch;
    const Extent sectors = Extent::of(ceil_div(own.scale_words, kSectorWords));
    const uint32_t step = 4 * kSectorWords * sectors.size;
    if (call_.ranks == 1 || !scatters_scales(call_) ||
        int64_t{tokens_} * call_.row_bytes <= thresholds_.scattered_scales_bytes / 8 ||
        int64_t{step} * target.layout_rows >
            std::min<int64_t>(call_.region.staging_slot_bytes * kStagingSlots, kMaxRows))
      return;
    own.landing_step = step;
    own.landing_sectors = sectors;
  }

  bool dispatch() {
    const Target& target = call_.header.target;
    const RowFormat& format = call_.dispatch.format;
    if (agreed_.operation != kPlanAndDispatch || call_.dispatch.arranged_scales.first != 0 ||
        !has_word_scales() || (target.x | target.x_step) % kVectorBytes != 0 || !is_near(target.x_step) ||
        !is_near(call_.planning.choices) || target.token_limit > kMostTokenRows)
      return false;
    if (split_ && call_.planning.layout.given()) return false;
    // Two stages let a token cross a link once.
    if (!split_ && agreed_.by_expert != 0 && tokens_ > call_.small_batch_tokens) return false;

    LowLatencyDispatch& own = layout_.dispatch = {};
    own.ids = NearMatrix::of(call_.planning.choices);
    own.wide_ids = call_.planning.choice_bytes == 8 ? 1 : 0;
    own.scales = NearMatrix::of(call_.dispatch.scales);
    own.scales.step = std::max(own.scales.step, 4U);
    own.scale_words = agreed_.scale_count * format.scale_bytes / 4;
    if (format.scale_type == ScaleType::kNvfp4) layout_.chunk_vectors = kNvfp4ChunkVectors;
    layout_.chunks = Extent::of(
        std::max(ceil_div<uint32_t>(layout_.vectors, layout_.chunk_vectors), ceil_div(own.scale_words, 32U)));
    own.chunk_pairs = Extent::of(ceil_div(layout_.chunks.size, 2U));
    own.chunk_scales = format.encoding == Encoding::kVerbatim ? ceil_div(own.scale_words, layout_.chunks.size)
                                                              : layout_.chunk_vectors * kVectorBytes * 8 /
                                                                    format.element_bits / format.scale_block;
    const uint32_t chunks = tokens_ * layout_.chunks.size;
    // A rank's tokens share a word of each bitmap.
    own.source_shift = logarithm_above(kMaxPacketTokens) - logarithm_above(std::max(call_.ranks, 2));
    own.checks_layout = call_.planning.layout.given() ? 1 : 0;
    if (!split_ && fits_packets()) offers_ |= kSendsPackets;
    if (!split_ && offers_ == 0) return false;

    if (!split_) select_landing_place();
    // Some of the warps have other work.
    const uint32_t warps_per_chunk = kLowLatencyThreads / 32 * 2 / 3 * known_.blocks / std::max(chunks, 1U);
    own.packet_fan_shift = std::bit_width(std::clamp(std::min(warps_per_chunk, layout_.top_k), 1U, 8U)) - 1;
    own.packet_tasks = chunks << own.packet_fan_shift;
    layout_.streams = layout_.tokens > kStreamedTokens ? 1 : 0;
    own.fan_shift = split_ ? 0 : own.packet_fan_shift;
    own.row_tasks = chunks << own.fan_shift;
    own.token_room = std::min<uint32_t>(target.token_limit, kMaxPacketTokens);
    own.layout_limit = agreed_.by_expert != 0 ? target.row_limit : target.token_limit;
    layout_.has_extras |= (call_.dispatch.zero_padding | call_.dispatch.zero_tail) != 0 ? 1 : 0;
    own.ranks = Extent::of(call_.ranks);
    own.early_experts = Extent::of(call_.placement.per_rank + 1);
    own.late_experts = Extent::of(call_.placement.per_rank);
    own.extra_experts = call_.placement.extra;
    // An even number of packets keeps each rank's Target aligned.
    own.body_packets =
        Extent::of(round_up(kTargetPackets + ceil_div(agreed_.experts + call_.ranks, kCountsPerPacket), 2));
    own.bins = (own.body_packets.size - kTargetPackets) * kCountsPerPacket;
    own.bitmap_words = std::max(ceil_div(tokens_, 32), 1);
    const uint32_t marked = std::max(layout_.tokens, kMaxPacketTokens);
    take_shared(sizeof(uint32_t) * (ceil_div(marked, 32U) + 1) * own.bins);
    own.choices_at = take_shared(sizeof(uint64_t) * marked << layout_.column_shift);
    own.bodies_at = take_shared(sizeof(Packet::word) * own.body_packets.size * (call_.ranks + 1));
    return true;
  }

  bool combine() {
    const CombineArguments& given = call_.combine;
    if (given.element != kBf16 || !aligned(given.out, kVectorBytes) ||
        !aligned(given.bias[0], kVectorBytes) || !aligned(given.bias[1], kVectorBytes) ||
        !is_near(given.active) || !is_near(call_.in_mailbox.record_bytes))
      return false;
    // Only the throughput algorithm sums on the expert's rank, and reports a signal that never came.
    if (!split_ && (given.signals.counters != nullptr ||
                    (given.order.partial_sums && tokens_ > call_.small_batch_tokens)))
      return false;

    if (given.active_are_ids && agreed_.by_expert == 0) return false;

    LowLatencyCombine& own = layout_.combine = {};
    own.out = NearMatrix::of(given.out);
    own.active = NearMatrix::of(given.active);
    if (given.active_bytes == 8) own.active.data += 4;
    if (given.active_are_ids) own.id_words = given.active_bytes / 4;
    const PlanLayout& tables = call_.tables;
    own.routes = reinterpret_cast<const Route*>(call_.plan + tables.routes);
    own.id_at = tables.id;
    own.most_tokens_at = tables.most_tokens;
    own.rows_at = agreed_.by_expert != 0 ? tables.packed_offsets + layout_.local_experts
                                         : tables.rank_offsets + call_.ranks;
    own.bases_at = agreed_.by_expert != 0 ? tables.expert_bases : tables.token_bases;
    own.limits_at = tables.row_limits;
    own.order = given.order;
    own.may_lack_rows = given.given_rows != call_.header.target.layout_rows ? 1 : 0;
    own.biases = (given.bias[0].data != nullptr ? 1 : 0) + (given.bias[1].data != nullptr ? 1 : 0);
    own.given_rows = given.given_rows;
    own.mailbox_tokens = static_cast<uint32_t>(
        std::min<int64_t>(call_.region.mailbox_slot_bytes / call_.in_mailbox.record_bytes, kMaxRows));
    layout_.chunks = Extent::of(ceil_div(layout_.vectors, kChunkVectors));
    own.chunk_sets = Extent::of(ceil_div(layout_.chunks.size, kChunksInFlight));
    const int cells = agreed_.by_expert != 0 ? agreed_.top_k : std::min(agreed_.top_k, call_.ranks);
    own.cell_bytes = round_up(call_.row_bytes, 128);
    const auto tokens_in = [&](int64_t room, int64_t cell_bytes) {
      return static_cast<uint32_t>(
          std::min<int64_t>(std::min<int64_t>(room, kMaxRows) / cell_bytes, kMaxLowLatencyTokens));
    };
    // By expert, more rows come back, and each takes a trip to find.
    const int64_t threshold =
        known_.reachable ? thresholds_.tagged_arena_bytes : thresholds_.tagged_combine_bytes;
    own.most_packet_tokens = std::min<int64_t>(
        packet_tokens(agreed_.by_expert != 0 ? threshold / 2 : threshold, cells),
        tokens_in(room_, int64_t{cells} * layout_.chunks.size * kChunkPackets * kPacketBytes));
    own.most_packet_rows =
        std::min(own.given_rows, own.most_packet_tokens * call_.ranks * (agreed_.by_expert != 0 ? cells : 1));
    own.most_pushed_tokens =
        tokens_in(call_.region.staging_slot_bytes * kStagingSlots, int64_t{cells} * own.cell_bytes);
    // A plan with exact sizes does not say where rows go back to.
    if (!known_.exact_plan && layout_.tokens <= own.most_packet_tokens) offers_ |= kSendsPackets;
    if (!known_.exact_plan && layout_.tokens <= own.most_pushed_tokens) offers_ |= kPushes;
    if (!split_ && offers_ == 0) return false;

    own.own_tokens = tokens_ / known_.blocks;
    // Rows that are copied first take twice the room.
    layout_.streams = layout_.tokens * (known_.reachable || split_ ? 1 : 2) >= kStreamedTokens ? 1 : 0;
    own.local_experts = Extent::of(layout_.local_experts);
    const int64_t bytes_on_gpu = int64_t{known_.ranks_on_gpu} * tokens_ * cells * call_.row_bytes;
    // A lane takes two vectors at a time if that halves its turns, or saves some where latency sets the pace.
    const uint32_t turns = ceil_div(layout_.tokens * layout_.vectors, kLowLatencyThreads * known_.blocks);
    const bool pairs = turns % 2 == 0 || turns > (bytes_on_gpu <= kCachedBytes ? 1 : 8);
    own.span_vectors = layout_.streams != 0 && pairs ? 64 : 32;
    own.spans = Extent::of(ceil_div(layout_.vectors, own.span_vectors));
    own.quarter_chunks = Extent::of(4 * layout_.chunks.size);
    own.parts = Extent::of(ceil_div(layout_.vectors, kPartVectors));
    own.slice_vectors = 8 * ceil_div<uint32_t>(ceil_div(layout_.vectors, 8U), known_.blocks);
    // Each stage costs a fence, so narrow ones pay only where they keep the rows in L2.
    const uint32_t widest = bytes_on_gpu <= kCachedBytes ? 64 : bytes_on_gpu <= 2 * kCachedBytes ? 32 : 8;
    own.stage_vectors = Extent::of(std::min(own.slice_vectors, widest));
    own.stages = ceil_div(own.slice_vectors, own.stage_vectors.size);
    take_shared(sizeof(ListedTerm) * tokens_ << layout_.column_shift);
    return true;
  }

  Call& call_;
  LowLatency& layout_;
  const Fingerprint& agreed_;
  const Thresholds& thresholds_;
  const Circumstances& known_;
  bool split_;
  int tokens_;
  int64_t room_;
  int shared_end_;
  uint32_t offers_ = known_.reachable ? kReachable : 0;
};

}  // namespace

void select(Call& call, const Thresholds& thresholds, const Circumstances& circumstances, bool split) {
  Selector(call, thresholds, circumstances, split).run();
}

}  // namespace tokenferry::low_latency
