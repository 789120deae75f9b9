// Dispatch. A row normally goes from its sender straight to its final place. A receiver moves it instead when
// its outputs are out of reach or the row waits in a mailbox, and copies it when several of its experts need
// it.
#pragma once

#include "kernels/dispatch/outputs.hpp"
#include "kernels/plan/routes.hpp"
#include "kernels/plan/tables.hpp"
#include "wire/fp8.hpp"

namespace tokenferry::protocol {

/// `kCasts` is whether rows are cast on the way.
template <class Machine, bool kCasts>
class Dispatch {
 public:
  static constexpr bool kCloses = false;

  TF_DEVICE explicit Dispatch(Exchange<Machine>& ex)
      : ex_(ex),
        m_(ex.m),
        call_(ex.call),
        agreed_(ex.agreed),
        token_(ex),
        refs_(at<RowRef>(token_.operands, 0)) {}

  TF_DEVICE void run() {
    bool succeeded = (call_.half & kSend) == 0 || begin();
    bool closing = false;
    if ((call_.half & kReceive) != 0) {
      if (!ex_.plans()) {
        ex_.copy_tables(false);
        token_.preload(WarpScheduler(m_).first_item(call_.header.tokens, {0, call_.row_bytes}));
      }
      const auto on_arrival = [this] { peek_at_mailboxes(); };
      succeeded = succeeded && (ex_.plans() ? TableBuilder(ex_).run(on_arrival) : meet_peers(ex_));
      if (succeeded) {
        succeeded = transfer(closing);
      } else {
        clear_ids(ex_, 0);
      }
    }
    ex_.finish(succeeded, closing);
  }

  TF_DEVICE void open(const Round& round) {
    if (from_mailbox_) return;
    share_freely(
        ex_, kOpenTickets, round, round.tokens_of(call_.header.tokens),
        [&](int item, Piece piece) { send(round, item, piece); }, true);
  }

  TF_DEVICE void serve(const Round& round) {
    const bool scatters = call_.scatter.data != nullptr;
    const bool only_fans_out = !from_mailbox_ && !scatters && !ex_.has(call_.rank, kStaged);
    if (only_fans_out && !two_stage_) return;
    share_remote_tokens(
        ex_, round, {from_mailbox_ || scatters, only_fans_out ? 2 : 1},
        [&](int source, int item, Piece piece) { receive(round, source, item, piece); }, true);
  }

  TF_DEVICE void close(const Round& /*round*/) {}

 protected:  // For net/dispatch.hpp.
  /// Everything that needs no peer: planning, filling the mailbox, and announcing both.
  TF_DEVICE bool begin() {
    const bool eager = (call_.header.flags & kEager) != 0;
    const int planners = ex_.plans() ? planner_blocks(ex_) : 1;
    const bool fills_late = (call_.header.flags & kFillsLate) != 0;
    if (!eager) prefetch();
    if (m_.block() < planners) {
      if (!ex_.plans()) {
        write_header(ex_, verdict_on_plan(ex_));
      } else if (!RoutePlanner(ex_, eager ? call_.base + ex_.mailbox_offset() : nullptr).run()) {
        return false;
      }
    }
    // While some blocks plan, the others already copy.
    if (eager) fill_mailbox(fills_late ? 1 : ex_.plans() && m_.blocks() >= 4 * planners ? planners : 0);
    const bool only_fills = fills_late && m_.block() != 0;
    const int announcers = only_fills ? m_.blocks() - 1 : eager && !fills_late ? m_.blocks() : planners;
    if (eager || m_.block() < planners) announce(ex_, announcers, only_fills);
    return true;
  }

  /// They are usually full by now, and looking while the headers load saves `await_mailboxes` a round trip.
  TF_DEVICE void peek_at_mailboxes() {
    if ((call_.header.flags & kFillsLate) == 0 || m_.warp() != watcher()) return;
    filled_ = true;
    TF_ROLLED
    for (int rank = m_.lane(); rank < call_.ranks; rank += Machine::kLanes) {
      filled_ &= reached(Machine::load_acquire(filled_flag(rank)), stamp(ex_.epoch));
    }
  }

  /// A warp that has neither headers nor counts to load in a call of the usual size.
  [[nodiscard]] TF_DEVICE int watcher() const { return greater(m_.warps() - 5, 0); }
  [[nodiscard]] TF_DEVICE const uint64_t* filled_flag(int rank) const {
    return ex_.call_flag(call_.base, call_.region.filled, rank);
  }

  /// A block waits for the mailboxes that fill late, unless it has already seen them full.
  [[nodiscard]] TF_DEVICE bool await_mailboxes() const {
    bool failed = false;
    TF_ROLLED
    for (int rank = m_.lane(); m_.warp() == watcher() && !filled_ && !failed && rank < call_.ranks;
         rank += Machine::kLanes) {
      if (!ex_.has(rank, kFillsLate)) continue;
      const Wait wait{filled_flag(rank), stamp(ex_.epoch), rank, kTransfer, false, 0};
      failed = wait_for<Machine>(call_, wait) != Waited::kReached;
    }
    if (m_.warp() == watcher()) m_.adopt_acquired();
    return !m_.any_in_block(failed);
  }

  /// Starts loading each warp's first row while the counts travel.
  TF_DEVICE void prefetch() const {
    const int token = WarpScheduler(m_).member;
    if (token < call_.header.tokens) m_.prefetch(call_.x.row(token), call_.row_bytes * (kCasts ? 2 : 1));
  }

  TF_DEVICE void fill_mailbox(int first_block) {
    if (m_.block() < first_block) return;
    if (ex_.plans() && first_block == 0)
      m_.sync_block();  // The planner's counters lie in the warps' scratch.
    const Round round = single_round(ex_, call_.header.tokens);
    const auto fill = [&](int token, Piece piece) {
      std::byte* record = round.record(call_.base, token);
      m_.sync_warp();
      if (m_.lane() == 0) refs_[0] = ref_in_record(round, record);
      m_.sync_warp();
      if (piece.begin != piece.end) move_own(token, 1, piece);
      if (piece.leads) publish_token(token_, token, record, !ex_.plans());
    };
    WarpScheduler(m_, first_block).share(round.tokens, round.slice, 0, fill, true);
  }

  TF_DEVICE bool transfer(bool& closing) {
    const Consensus all = consensus_of(ex_);
    from_mailbox_ = (all.all_flags & kEager) != 0;
    if (from_mailbox_ && (all.any_flags & kFillsLate) != 0 && !await_mailboxes()) return false;
    two_stage_ = !from_mailbox_ && agreed_.by_expert != 0 && call_.ranks > 1 &&
                 all.max_tokens > call_.small_batch_tokens;
    any_sources_ = (all.any_flags & kWantsSources) != 0;
    const bool staged = (all.any_flags & kStaged) != 0;
    in_rounds_ = !from_mailbox_ && (staged || two_stage_ || (all.any_flags & kScatters) != 0);
    closing = !from_mailbox_ && !in_rounds_;
    m_.set_streaming(all.max_tokens <= call_.small_batch_tokens);
    const Cut* cut = staged ? &call_.with_rows : &call_.without_rows;
    if (!run_rounds(ex_, in_rounds_ ? cut : nullptr, all.max_tokens, *this)) return false;
    fill_unused_rows(ex_);
    return true;
  }

  [[nodiscard]] TF_DEVICE RowRef ref_in_record(const Round& round, std::byte* record) const {
    return {round.cell(call_, record, 0), record + call_.record.extras, call_.scale_bytes};
  }

  [[nodiscard]] TF_DEVICE RowRef ref_of(int column) const {
    const int rank = token_.routes[column].rank;
    return ref_in(ex_.base(rank), ex_.peers[rank].target, call_.by_stride, token_.row(column));
  }

  /// Whether this is the token's first row on its rank: the one that crosses the link in two stages.
  [[nodiscard]] TF_DEVICE bool carries(int column) const {
    const Route& route = token_.routes[column];
    TF_ROLLED
    for (int earlier = route.lead; earlier < column; ++earlier) {
      if (token_.row(earlier) >= 0 && token_.routes[earlier].rank == route.rank) return false;
    }
    return true;
  }

  [[nodiscard]] TF_DEVICE int wire_bytes(Piece piece) const {
    return piece.end - piece.begin + (piece.begin == 0 ? agreed_.scale_count * call_.scale_bytes : 0);
  }

  TF_DEVICE void send(const Round& round, int item, Piece piece) {
    const int token = round.first_token + item;
    token_.locate_own(token);
    // Staged ranks deliver to themselves, from the staging ring.
    bool pulled = false;
    TF_ROLLED
    for (int column = m_.lane(); in_rounds_ && column < token_.used; column += Machine::kLanes) {
      const int rank = token_.routes[column].rank;
      if (rank == call_.rank || !ex_.has(rank, kStaged)) continue;
      pulled |= token_.row(column) >= 0;
      token_.token_rows[column] = token_.expert_rows[column] = -1;
    }
    if (piece.begin != piece.end) send_rows(round, item, piece, pulled);
    if (!piece.leads) return;
    if (in_rounds_) publish_token(token_, token, round.record(call_.base, item), true);
    if (piece.begin != 0) return;
    const Delivery delivery{call_.rank,
                            token,
                            {call_.weights.row(token), 0, call_.weights.step},
                            {call_.aux_weights.row(token), 0, call_.aux_weights.step}};
    OutputWriter(token_, delivery).run(any_sources_);
  }

  TF_DEVICE void send_rows(const Round& round, int item, Piece piece, bool pulled) {
    int places = token_.select([&](int column) {
      return token_.row(column) >= 0 && token_.owner(column) == column &&
             (!two_stage_ || token_.routes[column].rank == call_.rank || carries(column));
    });
    TF_ROLLED
    for (int place = m_.lane(); place < places; place += Machine::kLanes) {
      refs_[place] = ref_of(token_.list[place]);
      if (token_.routes[token_.list[place]].rank != call_.rank) ex_.crossed_bytes += wire_bytes(piece);
    }
    if (m_.any_in_warp(pulled)) {
      if (m_.lane() == 0) refs_[places] = ref_in_record(round, round.record(call_.base, item));
      ++places;
    }
    m_.sync_warp();
    if (places != 0) move_own(round.first_token + item, places, piece);
  }

  TF_DEVICE void receive(const Round& round, int source, int item, Piece piece) {
    std::byte* record = round.record(ex_.base(source), item);
    if (!token_.locate_remote(source, at<Route>(record, 0))) return;
    const bool pulls = from_mailbox_ || (source != call_.rank && ex_.has(call_.rank, kStaged));
    const auto has_row = [&](int column) {
      return token_.row(column) >= 0 && token_.owner(column) == column;
    };
    const int rows = piece.begin != piece.end ? token_.select(has_row) : 0;
    if (rows != 0) {
      const RowRef from = pulls ? ref_in_record(round, record) : ref_of(token_.list[0]);
      // Rows that the sender has already written.
      const int filled = pulls ? 0 : two_stage_ ? 1 : rows;
      int places = rows - filled;
      TF_ROLLED
      for (int place = m_.lane(); place < places; place += Machine::kLanes) {
        refs_[place] = ref_of(token_.list[filled + place]);
      }
      const int scaled_places = places;
      if (call_.scatter.data != nullptr) places += add_scatter_refs(places);
      m_.sync_warp();
      if (places != 0) move(from, places, scaled_places, piece);
      if (pulls && source != call_.rank && m_.lane() == 0) ex_.crossed_bytes += wire_bytes(piece);
    }
    if (!pulls || !piece.leads || piece.begin != 0) return;
    const Delivery delivery{source,
                            round.first_token + item,
                            {record + call_.record.weights, 0, 4},
                            {record + call_.record.aux_weights, 0, 4}};
    OutputWriter(token_, delivery).run(any_sources_);
  }

  TF_DEVICE int add_scatter_refs(int first) {
    const int rows = token_.select(
        [&](int column) { return token_.expert_rows[column] >= 0 && token_.routes[column].twin == column; });
    TF_ROLLED
    for (int place = m_.lane(); place < rows; place += Machine::kLanes) {
      refs_[first + place] = {call_.scatter.row(token_.expert_rows[token_.list[place]]), nullptr, 0};
    }
    return rows;
  }

  /// Moves a piece of one of this rank's tokens to the first `places` places.
  TF_DEVICE void move_own(int token, int places, Piece piece) {
    if constexpr (kCasts) {
      const auto cast = static_cast<Cast>(agreed_.cast);
      TF_ROLLED
      for (int begin = piece.begin; begin < piece.end; begin += kCastChunk) {
        const Piece chunk{begin, lesser(begin + kCastChunk, piece.end)};
        m_.cast(call_.x.row(token), refs_, places, chunk, cast, token_.cast_scales);
        const int first = begin / channels_per_scale(cast);
        const RowRef from{nullptr, reinterpret_cast<std::byte*>(token_.cast_scales - first), 4};
        const int end = ceil_div(chunk.end, channels_per_scale(cast));
        copy_scales(from, places, first, end, load_scales(from, first + m_.lane(), end));
        m_.sync_warp();
      }
    } else {
      move({call_.x.row(token), call_.scales.row(token), call_.scales.step}, places, places, piece);
    }
  }

  /// Copies a piece to the first `places` places, and the scales that go with it to the first
  /// `scaled_places`.
  TF_DEVICE void move(const RowRef& from, int places, int scaled_places, Piece piece) {
    int begin = 0;
    int end = piece.begin == 0 && call_.scale_bytes == 4 ? agreed_.scale_count : 0;
    if constexpr (kCasts) {
      const int channels = channels_per_scale(static_cast<Cast>(agreed_.cast));
      begin = piece.begin / channels;
      end = ceil_div(piece.end, channels);
    }
    // These are in flight together with the row.
    const ScalePair first = load_scales(from, begin + m_.lane(), end);
    m_.copy(from.row, refs_, places, piece);
    copy_scales(from, scaled_places, begin, end, first);
    if (!kCasts && piece.begin == 0 && call_.scale_bytes != 4) copy_scale_bytes(from, scaled_places);
  }

  /// Two per lane cover the usual 56.
  struct ScalePair {
    uint32_t low;
    uint32_t high;
  };

  TF_DEVICE static ScalePair load_scales(const RowRef& from, int index, int end) {
    const auto load = [&](int which) {
      return which < end ? *at<uint32_t>(from.scales, which * from.scale_step) : 0;
    };
    return {load(index), load(index + Machine::kLanes)};
  }

  /// `pair` holds the lane's first two.
  TF_DEVICE void copy_scales(const RowRef& from, int places, int begin, int end, ScalePair pair) const {
    TF_ROLLED
    for (int index = begin + m_.lane(); index < end; index += 2 * Machine::kLanes) {
      const int other = index + Machine::kLanes;
      TF_ROLLED
      for (int place = 0; place < places; ++place) {
        const RowRef to = refs_[place];
        *at<uint32_t>(to.scales, index * to.scale_step) = pair.low;
        if (other < end) *at<uint32_t>(to.scales, other * to.scale_step) = pair.high;
      }
      pair = load_scales(from, index + 2 * Machine::kLanes, end);
    }
  }

  TF_DEVICE void copy_scale_bytes(const RowRef& from, int places) const {
    TF_ROLLED
    for (int byte = m_.lane(); byte < agreed_.scale_count * call_.scale_bytes; byte += Machine::kLanes) {
      const int index = byte / call_.scale_bytes;
      const int within = byte % call_.scale_bytes;
      const std::byte value = from.scales[index * from.scale_step + within];
      TF_ROLLED
      for (int place = 0; place < places; ++place)
        refs_[place].scales[index * refs_[place].scale_step + within] = value;
    }
  }

  Exchange<Machine>& ex_;
  Machine& m_;
  const Call& call_;
  const Fingerprint& agreed_;
  TokenRoutes<Machine> token_;
  RowRef* refs_;
  bool from_mailbox_ = false;
  bool two_stage_ = false;  // A token crosses to a rank once, and fans out there.
  bool in_rounds_ = false;
  bool any_sources_ = false;
  bool filled_ = false;  // The watcher has seen its ranks' mailboxes full.
};

}  // namespace tokenferry::protocol
