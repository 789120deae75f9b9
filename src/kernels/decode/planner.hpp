// Planning on the decode path. Every block does all of it, so that none waits for another.
//
// A block marks each token in a bitmap per expert and per rank. A choice's ordinal is then the number of bits
// before its token's, whatever the order of the marking, and its row follows from the counts of the ranks
// before.
#pragma once

#include "kernels/decode/records.hpp"
#include "kernels/dispatch/unused_rows.hpp"

namespace tokenferry::protocol {

/// A choice in one word.
struct alignas(4) Choice {
  std::int16_t expert;  // Or -1.
  std::int16_t rank;    // Or -1.
};

/// An id as it lies in memory. Widening it at once would make a thread wait for the load.
struct RawId {
  int32_t low;
  int32_t high;
};

template <class Machine>
class DecodePlanner {
 public:
  TF_DEVICE explicit DecodePlanner(const DecodeExchange<Machine>& ex)
      : ex_(ex), m_(ex.m), call_(ex.call), agreed_(ex.agreed), decode_(ex.decode) {}

  /// The id of one of all choices, if there is one.
  [[nodiscard]] TF_DEVICE RawId id_at(int index) const {
    const int token = call_.by_top_k.divide(index);
    RawId id{};
    if (token >= call_.header.tokens) return id;
    const int32_t* words =
        &call_.planning.choices.template get<int32_t>(token, index - token * agreed_.top_k);
    id.low = words[0];
    if (call_.planning.choice_bytes == 8) id.high = words[1];
    return id;
  }

  /// The counts of the message and the bitmaps are neighbours. A barrier must follow.
  TF_DEVICE void clear() const {
    uint32_t* end = ex_.template scratch<uint32_t>(decode_.scratch.messages);
    TF_ROLLED
    for (uint32_t* word = own_counts() + m_.thread(); word < end; word += m_.threads()) *word = 0;
  }

  /// Marks and counts this thread's choices; `raw` is the first, which was loaded early. Returns whether it
  /// met one that only the general path can take: an id out of range, or a repeated one that needs a second
  /// row.
  [[nodiscard]] TF_DEVICE bool mark(RawId raw) const {
    bool irregular = false;
    TF_ROLLED
    for (int index = m_.thread(); index < call_.header.tokens * agreed_.top_k; index += m_.threads()) {
      const RawId next = id_at(index + m_.threads());
      const bool narrow = call_.planning.choice_bytes == 4 || raw.high == raw.low >> 31;
      const int id = narrow ? raw.low : kMaxExperts;
      Choice choice{-1, -1};
      if (id >= 0 && id < agreed_.experts) {
        const int token = call_.by_top_k.divide(index);
        choice = {static_cast<std::int16_t>(id), static_cast<std::int16_t>(call_.placement.rank_of(id))};
        const bool new_to_expert = set_bit(choice.expert, token);
        const bool new_to_rank = set_bit(agreed_.experts + choice.rank, token);
        if (new_to_expert) count_one(choice.expert);
        if (new_to_rank) count_one(agreed_.experts + choice.rank);
        irregular |= !new_to_expert && agreed_.expert_stride == 0;
      } else {
        irregular |= id != -1;
      }
      choices()[index] = choice;
      raw = next;
    }
    return irregular;
  }

  /// Within `each_column`. Needs `mark` and a barrier.
  [[nodiscard]] TF_DEVICE Column column_of(int token, int column) const {
    const Choice* row = choices() + token * agreed_.top_k;
    const Choice choice = row[column];
    const uint32_t same_rank =
        Machine::columns_with(agreed_.top_k, choice.rank, [&](int other) { return row[other].rank; });
    uint32_t same_expert = 1U << column;
    if (ex_.by_expert() && agreed_.expert_stride != 0)
      same_expert =
          Machine::columns_with(agreed_.top_k, choice.expert, [&](int other) { return row[other].expert; });
    const uint32_t* of_rank = bitmap(agreed_.experts + greater<int>(choice.rank, 0));
    const uint32_t* of_expert = bitmap(greater<int>(choice.expert, 0));
    const uint32_t earlier = (1U << (token & 31)) - 1;
    int word = token >> 5;
    int token_ordinal = Machine::count_bits(of_rank[word] & earlier);
    int expert_ordinal = Machine::count_bits(of_expert[word] & earlier);
    TF_ROLLED
    while (word-- > 0) {
      token_ordinal += Machine::count_bits(of_rank[word]);
      expert_ordinal += Machine::count_bits(of_expert[word]);
    }
    return Column::of(
        choice.expert, choice.rank, token, {token_ordinal, expert_ordinal},
        {Machine::lowest_bit(same_rank), Machine::highest_bit(same_rank), Machine::lowest_bit(same_expert)});
  }

  // The rest needs all ranks' messages. A counter is an expert, or `experts` plus a rank.
  [[nodiscard]] TF_DEVICE int count(int source, int counter) const {
    return load_bits<std::uint16_t>(ex_.peers.first +
                                    (source * ex_.peers.step + 12 * kHeaderUnits + 2 * counter));
  }

  /// The counts of the ranks before `source`.
  [[nodiscard]] TF_DEVICE int before(int source, int counter) const {
    constexpr int kBatch = 8;  // Loads in flight, and no loop within a node of the usual size.
    const int step = ex_.peers.step;
    const std::byte* place = ex_.peers.first + (12 * kHeaderUnits + 2 * counter);
    int sum = 0;
    TF_ROLLED
    for (; source > 0; source -= kBatch, place += kBatch * step) {
      // Reading the last again is quicker than branching around a load.
      for (int i = 0; i < kBatch; ++i)
        sum += load_bits<std::uint16_t>(place + lesser(i, source - 1) * step) * (i < source ? 1 : 0);
    }
    return sum;
  }

  [[nodiscard]] TF_DEVICE int total(int counter) const { return before(call_.ranks, counter); }

  /// The rows that an expert's group takes, padding included.
  [[nodiscard]] TF_DEVICE int padded(int rows) const {
    if (agreed_.expert_stride != 0) return agreed_.expert_stride;
    return call_.by_alignment.divide(rows + agreed_.alignment - 1) * agreed_.alignment;
  }

  /// A block finds the first row of every expert's group, where rows are grouped and no stride says it.
  TF_DEVICE void place_groups() const {
    if (!ex_.by_expert() || agreed_.expert_stride != 0) return;
    TF_ROLLED
    for (int rank = m_.warp(); rank < call_.ranks; rank += m_.warps()) {
      int end = 0;
      for_experts_of(rank, [&](int expert, bool real) {
        const int start = m_.scan(real ? padded(total(expert)) : 0, end);
        if (real) starts()[expert] = start;
      });
    }
    m_.sync_block();
  }

  /// Of an expert on `rank`, in the by-expert layout.
  [[nodiscard]] TF_DEVICE int start(int rank, int expert) const {
    if (agreed_.expert_stride == 0) return starts()[expert];
    return (expert - call_.placement.first_expert(rank)) * agreed_.expert_stride;
  }

  /// The first row of `source` in that group.
  [[nodiscard]] TF_DEVICE int expert_base(int source, int rank, int expert) const {
    return start(rank, expert) + before(source, expert);
  }

  /// The first row that the group may not use, on a rank whose rows end at `limit`.
  [[nodiscard]] TF_DEVICE int expert_limit(int rank, int expert, int limit) const {
    return agreed_.expert_stride == 0 ? limit : start(rank, expert) + agreed_.expert_stride;
  }

  [[nodiscard]] TF_DEVICE Gap gap_after(int local) const {
    const int expert = call_.placement.first_expert(call_.rank) + local;
    const int first = start(call_.rank, expert);
    const int rows = total(expert);
    const int end = lesser(first + padded(rows), call_.header.target.row_limit);
    return {lesser(first + rows, end), end};
  }

  /// A warp calls `work(expert, real)` in all lanes, for all experts of a rank.
  template <class Work>
  TF_DEVICE void for_experts_of(int rank, Work work) const {
    const int end = call_.placement.first_expert(rank + 1);
    TF_ROLLED
    for (int first = call_.placement.first_expert(rank); first < end; first += Machine::kLanes)
      work(first + m_.lane(), first + m_.lane() < end);
  }

 private:
  [[nodiscard]] TF_DEVICE uint32_t* own_counts() const { return ex_.message() + 3 * kHeaderUnits; }
  [[nodiscard]] TF_DEVICE Choice* choices() const {
    return ex_.template scratch<Choice>(decode_.scratch.choices);
  }
  [[nodiscard]] TF_DEVICE int32_t* starts() const {
    return ex_.template scratch<int32_t>(decode_.scratch.tables);
  }
  [[nodiscard]] TF_DEVICE uint32_t* bitmap(int counter) const {
    return ex_.template scratch<uint32_t>(decode_.scratch.bitmaps) + counter * decode_.bitmap_words;
  }

  /// Returns whether the bit was clear.
  [[nodiscard]] TF_DEVICE bool set_bit(int counter, int token) const {
    const uint32_t bit = 1U << (token & 31);
    return (Machine::or_in_block(bitmap(counter) + (token >> 5), bit) & bit) == 0;
  }

  TF_DEVICE void count_one(int counter) const {
    Machine::add_in_block(own_counts() + (counter >> 1), 1U << (counter & 1) * 16);
  }

  const DecodeExchange<Machine>& ex_;
  Machine& m_;
  const Call& call_;
  const Fingerprint& agreed_;
  const Decode& decode_;
};

}  // namespace tokenferry::protocol
