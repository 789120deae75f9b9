// Combine. A token's rank normally reads its rows where they lie. The expert's rank writes them to the
// token's record instead when they are out of reach, when it can sum several first, or when it may not wait.
#pragma once

#include "kernels/plan/token_routes.hpp"
#include "kernels/sync/handshake.hpp"
#include "kernels/sync/rounds.hpp"

namespace tokenferry::protocol {

template <class Machine, Element kElement>
class Combine {
 public:
  static constexpr bool kCloses = true;

  TF_DEVICE explicit Combine(Exchange<Machine>& ex)
      : ex_(ex),
        m_(ex.m),
        call_(ex.call),
        agreed_(ex.agreed),
        token_(ex),
        terms_(at<Term>(token_.operands, 0)),
        groups_(agreed_.by_expert != 0 && agreed_.partial_sums != 0) {}

  TF_DEVICE void run() {
    const bool eager = (call_.header.flags & kEager) != 0;
    const bool sends = (call_.half & kSend) != 0;
    const bool bounces = (call_.header.flags & kBounced) != 0 &&
                         (call_.given_rows <= call_.bounce_rows || needed_rows() <= call_.bounce_rows);
    if (sends && m_.block() == 0) write_header(ex_, verdict(), bounces ? kStaged : kBounced);
    // Whatever can be loaded early is, but not ahead of the announcement.
    const bool copies_first = eager || bounces;
    if (sends && !copies_first && m_.block() == 0) announce(ex_, 1);
    ex_.copy_tables(false);
    token_.preload(WarpScheduler(m_).first_item(call_.header.tokens, {0, call_.row_bytes}));
    if (sends && copies_first) {
      m_.sync_block();
      m_.set_streaming(true);
      if (eager) {
        fill_mailboxes([](int /*rank*/) { return true; });
      } else {
        fill_bounce_buffer();
      }
      announce(ex_, m_.blocks());
    }
    bool closing = false;
    const bool succeeded = (call_.half & kReceive) == 0 || (meet_peers(ex_) && transfer(closing));
    ex_.finish(succeeded, closing);
  }

  TF_DEVICE void open(const Round& round) {
    if (!in_rounds_) return;
    WarpScheduler(m_).share(
        round.tokens_of(call_.header.tokens), {0, 0}, round.index, [&](int item, Piece /*piece*/) {
          publish_token(token_, round.first_token + item, round.record(call_.base, item), true);
        });
  }

  TF_DEVICE void serve(const Round& round) {
    const Way way = way_from(call_.rank, false);
    if (!in_rounds_ || way == kMailbox) return;
    const bool only_sums = way == kInPlace && agreed_.value_width == 0;
    share_remote_tokens(ex_, round, {false, only_sums ? 2 : 1}, [&](int source, int item, Piece piece) {
      answer(round, source, round.record(ex_.base(source), item), piece);
    });
  }

  TF_DEVICE void close(const Round& round) {
    share_freely(ex_, kCloseTickets, round, round.tokens_of(call_.header.tokens),
                 [&](int item, Piece piece) { sum_token(round, item, piece); });
  }

 protected:  // For net/combine.hpp.
  enum Way : std::uint8_t { kInPlace, kStaging, kMailbox };

  /// How the rows of `rank` reach a token's rank, which may be its `own`.
  [[nodiscard]] TF_DEVICE Way way_from(int rank, bool own) const {
    if (mailbox_fits_ && ex_.has(rank, kEager)) return kMailbox;
    return !own && ex_.has(rank, kStaged) ? kStaging : kInPlace;
  }

  [[nodiscard]] TF_DEVICE bool sums_first(Way way, int rows) const {
    return groups_ && rows > 1 && (way == kStaging || (way == kInPlace && two_stage_));
  }

  /// Where a row from `rank` lies in a record. `column` is the first that has this row.
  [[nodiscard]] TF_DEVICE std::byte* row_in(const Round& round, std::byte* record, Way way, int rank,
                                            int column) const {
    return round.cell(call_, record, cell_per_rank(agreed_, call_.ranks, way == kStaging) ? rank : column);
  }

  [[nodiscard]] TF_DEVICE std::byte* values_in(std::byte* record, int rank, int column) const {
    const int cell = cell_per_rank(agreed_, call_.ranks, false) ? rank : column;
    return record + call_.record.extras + cell * agreed_.value_width * 4;
  }

  /// The rows of `x` up to the last that holds a token.
  [[nodiscard]] TF_DEVICE int needed_rows() const {
    const int32_t* plan = call_.plan;
    if (agreed_.by_expert == 0)
      return lesser(plan[call_.tables.rank_offsets + call_.ranks], call_.header.target.token_limit);
    int local = ex_.local_experts() - 1;
    while (local >= 0 && plan[call_.tables.expert_counts + local] == 0) --local;
    return local < 0 ? 0 : plan[call_.tables.expert_ends + local];
  }

  [[nodiscard]] TF_DEVICE Verdict verdict() const {
    const Verdict verdict = verdict_on_plan(ex_);
    if (call_.given_rows == call_.header.target.layout_rows || needed_rows() <= call_.given_rows)
      return verdict;
    return {kMissingRows, verdict.plan_id, call_.given_rows, needed_rows()};
  }

  TF_DEVICE bool transfer(bool& closing) {
    const Consensus all = consensus_of(ex_);
    mailbox_fits_ = all.max_tokens * call_.in_mailbox.record_bytes <= call_.region.mailbox_slot_bytes;
    const bool from_mailbox = mailbox_fits_ && (all.all_flags & kEager) != 0;
    const bool staged = mailbox_fits_ ? all.any_staged_late : (all.any_flags & kStaged) != 0;
    two_stage_ = groups_ && all.max_tokens > call_.small_batch_tokens;
    in_rounds_ = !from_mailbox && call_.ranks > 1 && (staged || two_stage_ || agreed_.value_width != 0);
    closing = all.any_in_place && call_.ranks > 1;
    m_.set_streaming(all.max_tokens <= call_.small_batch_tokens);
    const Cut* cut = staged || two_stage_ ? &call_.with_rows : &call_.without_rows;
    return run_rounds(ex_, in_rounds_ ? cut : nullptr, all.max_tokens, *this);
  }

  /// A warp copies a piece of one of this rank's rows.
  TF_DEVICE void copy_row(int row, std::byte* to, Piece piece) {
    RowRef* ref = at<RowRef>(token_.operands, 0);
    m_.sync_warp();
    if (m_.lane() == 0) ref->row = to;
    m_.sync_warp();
    m_.copy(call_.x.row(row), ref, 1, piece, true);
  }

  /// The local expert of the `index`th choice that this rank received, padding left out.
  [[nodiscard]] TF_DEVICE int group_of(int index) const {
    const int32_t* packed = ex_.table(call_.tables.packed_offsets);
    int local = 0;
    TF_ROLLED
    for (int first = 1; first < ex_.local_experts(); first += Machine::kLanes) {
      const int next = first + m_.lane();
      const uint32_t passed = m_.ballot(next < ex_.local_experts() && packed[next] <= index);
      if (passed == 0) break;
      local += Machine::count_bits(passed);
    }
    return local;
  }

  /// Calls `work(row, own, piece)` for this warp's share of the rows of `x` that hold a token. `own` is
  /// whether that is one of this rank's.
  template <class Work>
  TF_DEVICE void share_real_rows(Piece whole, Work work) const {
    const int32_t* packed = ex_.table(call_.tables.packed_offsets);
    const int32_t* by_source = ex_.table(call_.tables.rank_offsets);
    const int rows = agreed_.by_expert != 0 ? packed[ex_.local_experts()]
                                            : lesser(by_source[call_.ranks], call_.given_rows);
    WarpScheduler(m_).share(rows, whole, 0, [&](int index, Piece piece) {
      int row = index;
      bool own = index >= by_source[call_.rank] && index < by_source[call_.rank + 1];
      if (agreed_.by_expert != 0) {
        const int local = group_of(index);
        const int position = index - packed[local];
        const int64_t range = ex_.wide_table(call_.tables.source_ranges)[local * call_.ranks + call_.rank];
        row = ex_.table(call_.tables.expert_offsets)[local] + position;
        own = position >= range >> 32 && position < (range >> 32) + (range & 0xFFFFFFFF);
      }
      if (row < call_.given_rows) work(row, own, piece);
    });
  }

  /// Calls `work(row, rank, token, column, piece)` for this warp's share of the rows and their origins.
  template <class Work>
  TF_DEVICE void share_returning_rows(Piece whole, Work work) const {
    const Target& target = call_.header.target;
    share_real_rows(whole, [&](int row, bool /*own*/, Piece piece) {
      const int token = call_.origins[row];
      const int origin = call_.origins[target.layout_rows + row];
      const int rank = origin >> 8;
      const int column = origin & 0xFF;
      if (rank < 0 || rank >= call_.ranks || column >= agreed_.top_k || ex_.masked(rank)) return;
      work(row, rank, token, column, piece);
    });
  }

  /// Pushes every row for a rank that is `near` to its token's record, without knowing whether that rank has
  /// begun the call.
  template <class Near>
  TF_DEVICE void fill_mailboxes(Near near) {
    const Round round = single_round(ex_, 0);
    share_returning_rows(round.slice, [&](int row, int rank, int token, int column, Piece piece) {
      if (!near(rank)) return;
      // The fingerprint has not been compared yet, so stay within the slot whatever the peer expects.
      if (token < 0 || (int64_t{token} + 1) * round.record_bytes > call_.region.mailbox_slot_bytes) return;
      if (word_of_leaving<Machine>(call_, ex_.epoch, rank) != 0) return;  // Its slot may hold a later call.
      std::byte* record = round.record(base_of(call_, rank), token);
      copy_row(row, row_in(round, record, kMailbox, call_.rank, column), piece);
      if (piece.begin == 0 && agreed_.value_width != 0) {
        copy_floats(m_, call_.values.row(row), call_.values.step, values_in(record, call_.rank, column),
                    agreed_.value_width);
      }
      if (rank != call_.rank && m_.lane() == 0) ex_.crossed_bytes += piece.end - piece.begin;
    });
  }

  /// Copies the rows that peers will read to the same places on the bounce buffer.
  TF_DEVICE void fill_bounce_buffer() {
    const Target& target = call_.header.target;
    share_real_rows({0, call_.row_bytes}, [&](int row, bool own, Piece piece) {
      if (!own && row < call_.bounce_rows)
        copy_row(row, call_.base + (target.x + row * target.x_step), piece);
    });
  }

  /// Writes to a token's record what its rank will not read in place.
  TF_DEVICE void answer(const Round& round, int source, std::byte* record, Piece piece) {
    if (!token_.locate_remote(source, at<Route>(record, 0))) return;
    int rows = token_.select([&](int column) { return token_.row(column) >= 0; });
    if (agreed_.by_expert == 0) rows = lesser(rows, 1);
    const Way way = way_from(call_.rank, false);
    const bool sums = sums_first(way, rows);
    if (sums) {
      TF_ROLLED
      for (int index = m_.lane(); index < rows; index += Machine::kLanes) {
        const int column = token_.list[index];
        const float* weights = at<float>(record, call_.record.weights);
        const float weight = agreed_.weight_width != 0 ? weights[token_.weight_index(column)] : 1.0F;
        terms_[index] = {call_.x.row(token_.row(column)), weight, kPlain};
      }
      m_.sync_warp();
      m_.template sum<kElement>(
          terms_, rows, row_in(round, record, kStaging, call_.rank, token_.owner(token_.list[rows - 1])),
          piece, true);
    }
    const bool copies = !sums && way == kStaging;
    TF_ROLLED
    for (int index = 0; index < rows; ++index) {
      const int column = token_.list[index];
      const int owner = token_.owner(column);
      if (copies) copy_row(token_.row(column), row_in(round, record, kStaging, call_.rank, owner), piece);
      if (piece.begin == 0 && agreed_.value_width != 0) {
        copy_floats(m_, call_.values.row(token_.row(column)), call_.values.step,
                    values_in(record, call_.rank, owner), agreed_.value_width);
      }
    }
    if (m_.lane() == 0) ex_.crossed_bytes += (piece.end - piece.begin) * (sums ? 1 : copies ? rows : 0);
  }

  static constexpr int kNoTerm = 0x7FFFFFFF;

  /// Makes the term that a column adds to its token's sum, given in `list` the rank of each column that has a
  /// row.
  /// Returns the key that orders it, or kNoTerm.
  TF_DEVICE int make_term(const Round& round, int item, int column, int bytes, Term& term) {
    const int row = token_.row(column);
    if (row < 0) return kNoTerm;
    const int rank = token_.routes[column].rank;
    int rows = 0;
    int last = column;
    TF_BY_FOUR
    for (int other = 0; other < token_.used; ++other) {
      const bool beside = token_.list[other] == rank;
      rows += beside ? 1 : 0;
      last = beside ? other : last;
    }
    const int token = round.first_token + item;
    const Way way = way_from(rank, rank == call_.rank);
    const bool summed = rank != call_.rank && sums_first(way, rows);
    const bool single = agreed_.by_expert == 0 || summed;
    if (single && column != last) return kNoTerm;

    if (way == kMailbox) {
      const Round mailbox = single_round(ex_, 0);
      term.row = row_in(mailbox, mailbox.record(call_.base, token), kMailbox, rank, token_.owner(column));
    } else if (way == kStaging || summed) {
      term.row = row_in(round, round.record(call_.base, item), kStaging, rank, token_.owner(column));
    } else if (rank == call_.rank) {
      term.row = call_.x.row(row);
    } else {
      const Target& target = ex_.peers[rank].target;
      term.row = ex_.base(rank) + (target.x + row * target.x_step);
      ex_.crossed_bytes += bytes;
    }

    const bool weighted = agreed_.weight_width != 0 && !single;
    term.weight = weighted ? call_.weights.template get<float>(token, token_.weight_index(column)) : 1.0F;
    // Rounding a lone, unweighted row changes nothing.
    const bool grouped = groups_ && !single && (rows > 1 || weighted);
    term.kind = !grouped ? kPlain : column == last ? kEndsGroup : kInGroup;
    return (call_.by_column == 0 ? rank : groups_ ? last : column) * kMaxTopK + column;
  }

  TF_DEVICE void sum_token(const Round& round, int item, Piece piece) {
    const int token = round.first_token + item;
    token_.locate_own(token);
    Term* unsorted = terms_ + token_.count + 2;
    TF_ROLLED
    for (int column = m_.lane(); column < token_.used; column += Machine::kLanes) {
      token_.list[column] = token_.row(column) < 0 ? -1 : token_.routes[column].rank;
    }
    m_.sync_warp();
    TF_ROLLED
    for (int column = m_.lane(); column < token_.used; column += Machine::kLanes) {
      token_.keys[column] = make_term(round, item, column, piece.end - piece.begin, unsorted[column]);
    }
    int biases = 0;
    for (const Matrix& bias : call_.bias) {
      if (bias.data == nullptr) continue;
      if (m_.lane() == 0) terms_[biases] = {bias.row(token), 1.0F, kPlain};
      ++biases;
    }
    m_.sync_warp();
    int terms = 0;
    TF_ROLLED
    for (int first = 0; first < token_.used; first += Machine::kLanes) {
      const int column = first + m_.lane();
      const int key = column < token_.used ? token_.keys[column] : kNoTerm;
      terms += Machine::count_bits(m_.ballot(key != kNoTerm));
      if (key == kNoTerm) continue;
      int position = 0;
      TF_BY_FOUR
      for (int other = 0; other < token_.used; ++other) position += token_.keys[other] < key ? 1 : 0;
      terms_[biases + position] = unsorted[column];
      token_.list[position] = column;
    }
    m_.sync_warp();
    m_.template sum<kElement>(terms_, biases + terms, call_.out.row(token), piece);
    if (piece.begin == 0 && agreed_.value_width != 0) gather_values(round, item, terms);
  }

  [[nodiscard]] TF_DEVICE float value_of(const Round& round, int item, int column, int index) const {
    const int rank = token_.routes[column].rank;
    const bool in_mailbox = way_from(rank, false) == kMailbox;
    if (rank == call_.rank && !in_mailbox) return call_.values.template get<float>(token_.row(column), index);
    std::byte* record = in_mailbox ? single_round(ex_, 0).record(call_.base, round.first_token + item)
                                   : round.record(call_.base, item);
    return at<float>(values_in(record, rank, token_.owner(column)), 0)[index];
  }

  TF_DEVICE void gather_values(const Round& round, int item, int terms) const {
    float* out = call_.out_values + int64_t{round.first_token + item} * call_.out_value_width;
    TF_ROLLED
    for (int index = m_.lane(); index < call_.out_value_width; index += Machine::kLanes) {
      float total = 0;
      TF_ROLLED
      for (int term = 0; agreed_.sum_values != 0 && term < terms; ++term) {
        total += value_of(round, item, token_.list[term], index);
      }
      out[index] = total;
    }
    if (agreed_.sum_values != 0) return;
    m_.sync_warp();
    TF_ROLLED
    for (int column = m_.lane(); column < token_.used; column += Machine::kLanes) {
      if (token_.row(column) < 0) continue;
      const int index = token_.weight_index(column);
      out[index] = value_of(round, item, column, agreed_.by_expert != 0 ? 0 : index);
    }
  }

  Exchange<Machine>& ex_;
  Machine& m_;
  const Call& call_;
  const Fingerprint& agreed_;
  TokenRoutes<Machine> token_;
  Term* terms_;
  bool groups_;  // A token's rows on one rank are summed and rounded first, wherever that happens.
  bool mailbox_fits_ = false;
  bool two_stage_ = false;  // It happens on the expert's rank, so one row crosses.
  bool in_rounds_ = false;
};

}  // namespace tokenferry::protocol
