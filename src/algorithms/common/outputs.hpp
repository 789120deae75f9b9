// The small outputs of dispatch: ids, weights and the origin of each row.
#pragma once

#include "comm/handshake.hpp"
#include "comm/rounds.hpp"
#include "plan/token_routes.hpp"

namespace tokenferry::protocol {

/// Where a row and its scales lie on a rank.
TF_DEVICE RowRef ref_in(std::byte* base, const Target& target, const Divisor& by_stride, int row) {
  return {base + (target.x + row * target.x_step),
          base + target.scales.offset(row, by_stride, target.swizzled != 0), target.scales.step};
}

template <class Machine>
TF_DEVICE RowRef final_ref(const TokenRoutes<Machine>& located, int column) {
  const int rank = located.routes[column].rank;
  return ref_in(located.ex.base(rank), located.ex.peers[rank].target, located.ex.call.by_stride,
                located.row(column));
}

/// One token, as seen by the rank that delivers it.
struct Delivery {
  int source;
  int token;
  Matrix weights;  // Its own row.
  Matrix aux_weights;
};

/// Writes the small outputs of a token to every rank on which `columns` has a row for it.
template <class Machine>
class OutputWriter {
 public:
  TF_DEVICE OutputWriter(TokenRoutes<Machine>& located, const Delivery& delivery)
      : ex_(located.ex), token_(located), delivery_(delivery) {}

  TF_DEVICE void run(bool any_sources) {
    write_per_row();
    if (ex_.agreed.by_expert != 0 && !any_sources) return;
    const int ranks = token_.select(
        [&](int column) { return token_.token_rows[column] >= 0 && token_.routes[column].lead == column; });
    const bool with_weights =
        ex_.agreed.by_expert == 0 && greater(ex_.agreed.weight_width, ex_.agreed.aux_width) != 0;
    TF_ROLLED
    for (int index = ex_.m.lane(); index < ranks * token_.count; index += Machine::kLanes) {
      const int position = ex_.call.by_top_k.divide(index);
      const int column = index - position * token_.count;
      const int lead = token_.list[position];
      const Weights weights = with_weights && ex_.agreed.from_map == 0 ? weights_at(column) : Weights{};
      write_column(lead, column);
      if (with_weights && ex_.agreed.from_map == 0)
        write_weights(lead, column, weights, goes_to(column, token_.routes[lead].rank));
    }
    if (with_weights && ex_.agreed.from_map != 0) write_dense_weights(ranks);
  }

 private:
  struct Weights {
    float main;
    float aux;
  };

  [[nodiscard]] TF_DEVICE Weights weights_at(int index) const {
    return {ex_.agreed.weight_width != 0 ? delivery_.weights.get<float>(0, index) : 0.0F,
            ex_.agreed.aux_width != 0 ? delivery_.aux_weights.get<float>(0, index) : 0.0F};
  }

  /// Of a by-expert row. Combine adds a shared one once for each of its columns, so it gets their mean.
  [[nodiscard]] TF_DEVICE Weights row_weights(int column) const {
    Weights sum = weights_at(token_.weight_index(column));
    if (ex_.agreed.expert_stride == 0 || (ex_.agreed.weight_width | ex_.agreed.aux_width) == 0) return sum;
    float sharers = 1;
    TF_ROLLED
    for (int other = column + 1; other < token_.used; ++other) {
      if (token_.routes[other].twin != column) continue;
      const Weights weights = weights_at(other);
      sum = {sum.main + weights.main, sum.aux + weights.aux};
      ++sharers;
    }
    return sharers == 1 ? sum : Weights{sum.main / sharers, sum.aux / sharers};
  }

  /// A rank gets the token's whole row, or zeros with the entries of its own choices.
  TF_DEVICE void write_dense_weights(int ranks) const {
    const int experts = ex_.agreed.experts;
    TF_ROLLED
    for (int position = 0; position < ranks; ++position) {
      const int lead = token_.list[position];
      const Target& target = ex_.peers[token_.routes[lead].rank].target;
      const auto fill = [&](int64_t output, const Matrix& weights) {
        if (output == 0) return;
        std::byte* row =
            ex_.base(token_.routes[lead].rank) + output + int64_t{4} * token_.token_rows[lead] * experts;
        if (target.mask_weights == 0) return copy_floats(ex_.m, weights.data, weights.step, row, experts);
        TF_ROLLED
        for (int expert = ex_.m.lane(); expert < experts; expert += Machine::kLanes)
          at<float>(row, 0)[expert] = 0;
      };
      fill(target.weights, delivery_.weights);
      fill(target.aux_weights, delivery_.aux_weights);
    }
    ex_.m.sync_warp();
    TF_ROLLED
    for (int column = ex_.m.lane(); column < token_.used; column += Machine::kLanes) {
      const Route& route = token_.routes[column];
      if (token_.token_rows[column] >= 0) write_weights(column, route.expert, weights_at(route.expert), true);
    }
  }

  [[nodiscard]] TF_DEVICE bool goes_to(int column, int rank) const {
    return token_.routes[column].expert >= 0 && token_.routes[column].rank == rank;
  }

  TF_DEVICE void write_per_row() const {
    TF_ROLLED
    for (int column = ex_.m.lane(); column < token_.used; column += Machine::kLanes) {
      const int row = token_.row(column);
      if (row < 0 || token_.owner(column) != column) continue;
      std::byte* base = ex_.base(token_.routes[column].rank);
      const Target& target = ex_.peers[token_.routes[column].rank].target;
      if (target.origins != 0) {
        int32_t* origins = at<int32_t>(base, target.origins) + row;
        origins[0] = delivery_.token;
        origins[target.layout_rows] = delivery_.source * 256 + column;
      }
      if (ex_.agreed.by_expert == 0) continue;
      const Weights weights = row_weights(column);
      if (target.weights != 0) at<float>(base, target.weights)[row] = weights.main;
      if (target.aux_weights != 0) at<float>(base, target.aux_weights)[row] = weights.aux;
    }
  }

  TF_DEVICE void write_column(int lead, int column) const {
    const int rank = token_.routes[lead].rank;
    const int64_t row = token_.token_rows[lead];
    std::byte* base = ex_.base(rank);
    const Target& target = ex_.peers[rank].target;
    const bool here = goes_to(column, rank);
    if (target.ids != 0) {
      const int id = here ? token_.routes[column].expert - ex_.call.placement.first_expert(rank) : -1;
      const int64_t entry = row * token_.count + column;
      if (target.id_bytes == 8) {
        at<int64_t>(base, target.ids)[entry] = id;
      } else {
        at<int32_t>(base, target.ids)[entry] = id;
      }
    }
    if (target.sources == 0) return;
    int32_t* sources = at<int32_t>(base, target.sources) + row * (token_.count + 2);
    sources[2 + column] = here ? token_.expert_rows[column] : -1;
    if (column != lead) return;
    int last = token_.used - 1;
    while (!goes_to(last, rank)) --last;
    sources[0] = delivery_.source * target.source_stride + delivery_.token;
    sources[1] = delivery_.source * token_.count + last;
  }

  /// `here` is whether this entry belongs to a choice on the rank of `lead`.
  TF_DEVICE void write_weights(int lead, int index, Weights weights, bool here) const {
    const int rank = token_.routes[lead].rank;
    const Target& target = ex_.peers[rank].target;
    if (!here && target.mask_weights != 0) weights = {};
    const int64_t entry =
        int64_t{token_.token_rows[lead]} * greater(ex_.agreed.weight_width, ex_.agreed.aux_width) + index;
    if (target.weights != 0) at<float>(ex_.base(rank), target.weights)[entry] = weights.main;
    if (target.aux_weights != 0) at<float>(ex_.base(rank), target.aux_weights)[entry] = weights.aux;
  }

  const Exchange<Machine>& ex_;
  TokenRoutes<Machine>& token_;
  const Delivery& delivery_;
};

}  // namespace tokenferry::protocol
