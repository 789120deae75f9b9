// The token rank's part of a combine: a warp finds a token's rows, wherever they lie, and sums them in order.
#pragma once

#include "algorithms/common/cast_rows.hpp"
#include "algorithms/common/cells.hpp"
#include "plan/token_routes.hpp"

namespace tokenferry::protocol {

template <class Machine, Element kElement>
class TokenSide {
 public:
  TF_DEVICE TokenSide(Exchange<Machine>& ex, TokenRoutes<Machine>& token, const Schedule& schedule)
      : schedule_(schedule),
        ex_(ex),
        m_(ex.m),
        call_(ex.call),
        agreed_(ex.agreed),
        token_(token),
        terms_(at<Term>(token.operands, 0)) {}

  /// Every warp calls this once for each round.
  TF_DEVICE void sum_round(const Round& round) {
    share_freely(ex_, kCloseTickets, round, round.tokens_of(call_.header.tokens),
                 [&](int item, Piece piece) { sum_token(round, item, piece); });
  }

 private:
  /// Makes the term that a column adds, given in `list` the rank of each column that has a row. Returns its
  /// key.
  TF_DEVICE int make_term(const Round& round, int item, int column, int bytes, Term& term) {
    const int row = token_.row(column);
    if (row < 0) return kNoTerm;
    const SumOrder order = call_.combine.order;
    const int rank = token_.routes[column].rank;
    const Siblings siblings = Siblings::of(token_.list, token_.used, column);
    const int token = round.first_token + item;
    const bool reads_x = kElement != kCastBf16 && rank == call_.rank;
    const Way way = schedule_.way_from(ex_.peers[rank], reads_x);
    const bool summed = rank != call_.rank && schedule_.sums_first(order, way, siblings.count);
    const bool single = agreed_.by_expert == 0 || summed;
    if (single && column != siblings.last) return kNoTerm;

    if (way == kMailbox) {
      const Round mailbox = single_round(ex_, 0);
      term.row =
          row_in(call_, mailbox, mailbox.record(call_.base, token), kMailbox, rank, token_.owner(column));
    } else if (way == kStaging || summed) {
      term.row = row_in(call_, round, round.record(call_.base, item), kStaging, rank, token_.owner(column));
    } else if (reads_x) {
      term.row = call_.x.row(row);
    } else {
      const Target& target = ex_.peers[rank].target;
      count_remote_reads(call_, rank, 1);
      term.row = ex_.base(rank) + (target.x + row * target.x_step);
      if (rank != call_.rank) ex_.crossed_bytes += bytes;
    }

    const bool weighted = agreed_.weight_width != 0 && !single;
    term.weight = weighted ? call_.weights.template get<float>(token, token_.weight_index(column)) : 1.0F;
    term.kind = single ? kPlain : order.kind(column, siblings, weighted);
    return order.key(rank, column, order.partial_sums ? siblings.last : column);
  }

  TF_DEVICE void sum_token(const Round& round, int item, Piece piece) {
    const int token = round.first_token + item;
    token_.locate_own(token);
    const int biases = add_biases(call_.combine.bias, token, terms_, m_.lane() == 0);
    const int terms =
        token_.sort_terms(terms_ + biases, terms_ + token_.count + 2, [&](int column, Term& term) {
          return make_term(round, item, column, piece.end - piece.begin, term);
        });
    sum_terms<kElement>(m_, call_, terms_, biases + terms, call_.combine.out.row(token), piece);
    if (piece.begin == 0 && agreed_.value_width != 0) gather_values(round, item, terms);
  }

  /// The values that came with a column's row.
  [[nodiscard]] TF_DEVICE Matrix values_of(const Round& round, int item, int column) const {
    const int rank = token_.routes[column].rank;
    const bool in_mailbox = schedule_.way_from(ex_.peers[rank], false) == kMailbox;
    const Matrix& own = call_.combine.values;
    if (rank == call_.rank && !in_mailbox) return {own.row(token_.row(column)), 0, own.step};
    std::byte* record = in_mailbox ? single_round(ex_, 0).record(call_.base, round.first_token + item)
                                   : round.record(call_.base, item);
    return {values_in(call_, record, rank, token_.owner(column)), 0, sizeof(float)};
  }

  TF_DEVICE void gather_values(const Round& round, int item, int terms) const {
    float* out = call_.combine.out_values + int64_t{round.first_token + item} * call_.combine.out_value_width;
    const int summed = agreed_.sum_values != 0 ? terms : 0;
    // These take the place of the terms, whose rows have been summed.
    Matrix* addends = at<Matrix>(token_.operands, 0);
    m_.sync_warp();
    TF_ROLLED
    for (int term = m_.lane(); term < summed; term += Machine::kLanes)
      addends[term] = values_of(round, item, token_.list[term]);
    m_.sync_warp();
    TF_ROLLED
    for (int index = m_.lane(); index < call_.combine.out_value_width; index += Machine::kLanes) {
      float total = 0;
      TF_ROLLED
      for (int term = 0; term < summed; ++term) total += addends[term].template get<float>(0, index);
      out[index] = total;
    }
    if (agreed_.sum_values != 0) return;
    m_.sync_warp();
    TF_ROLLED
    for (int column = m_.lane(); column < token_.used; column += Machine::kLanes) {
      if (token_.row(column) < 0) continue;
      const int index = token_.weight_index(column);
      out[index] = values_of(round, item, column).template get<float>(0, agreed_.by_expert != 0 ? 0 : index);
    }
  }

  const Schedule& schedule_;
  Exchange<Machine>& ex_;
  Machine& m_;
  const Call& call_;
  const Fingerprint& agreed_;
  TokenRoutes<Machine>& token_;
  Term* terms_;
};

}  // namespace tokenferry::protocol
