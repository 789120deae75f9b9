// The sender of a dispatch's tagged rows. A task is one chunk of a token's record, which goes to all its
// ranks.
#pragma once

#include "kernels/decode/planner.hpp"

namespace tokenferry::protocol {

/// A warp plans a token, and lists its record on each rank that it chose. `each(index, column)` sees all
/// columns.
template <class Machine, class Each>
TF_DEVICE int list_records(const DecodeExchange<Machine>& ex, const DecodePlanner<Machine>& planner,
                           int token, Unit** records, Each each) {
  Unit* record = nullptr;
  const auto leads = [&](int index) {
    const Column column = planner.column_of(token, index);
    each(index, column);
    std::byte* peer = column.expert() >= 0 && column.lead() == index ? ex.links[column.rank()] : nullptr;
    record = record_at(ex, peer == nullptr ? ex.call.base : peer, ex.call.rank, ex.call.header.way,
                       column.token_ordinal());
    return peer != nullptr;
  };
  return Machine::list_columns(ex.agreed.top_k, leads,
                               [&](int /*index*/, int place) { records[place] = record; });
}

template <class Machine>
TF_DEVICE void store_everywhere(Unit* const* records, int places, int index, const Unit& unit) {
  constexpr int kBatch = 8;
  TF_ROLLED
  for (int first = 0; first < places; first += kBatch) {
    Unit* to[kBatch];
    for (int i = 0; i < kBatch; ++i) to[i] = records[first + i];
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < places) Machine::store_unit(to[i] + index, unit);
    }
  }
}

TF_DEVICE Route* routes_in_plan(const Call& call, int token) {
  return reinterpret_cast<Route*>(call.plan + call.tables.routes) + token * call.header.fingerprint.top_k;
}

template <class Machine, Encoding kEncoding>
class TaggedSender {
 public:
  TF_DEVICE TaggedSender(DecodeExchange<Machine>& ex, const DecodeToken<Machine>& token)
      : ex_(ex), call_(ex.call), decode_(ex.decode), token_(token) {}

  /// Brings a task's units into the warp's buffer, but for what planning adds. It needs nothing of the block.
  TF_DEVICE void load(const Task& task) const {
    const int top_k = ex_.agreed.top_k;
    const int head = task.position - decode_.row_chunks;
    const std::byte* row = call_.x.row(task.item);
    const int begin = chunk_begin(task.position, call_.row_bytes);
    if (head >= 0) {
      Machine::each_column(kChunkUnits, [&](int unit) {
        const int index = head * kChunkUnits + unit;
        const uint32_t* from = nullptr;
        if (index < ex_.agreed.weight_width) from = &call_.weights.template get<uint32_t>(task.item, index);
        if (!kCasts && index >= top_k && index < top_k + decode_.scale_units)
          from = &call_.dispatch.scales.template get<uint32_t>(task.item, index - top_k);
        units()[unit].word[2] = from != nullptr ? *from : 0;
      });
    } else if constexpr (kCasts) {
      const ScaleType type = call_.dispatch.format.scale_type;
      ex_.m.cast_to_scratch(row, token_.buffer(), {begin, begin + kChunkBytes},
                            type == ScaleType::kUe8m0 ? ScaleType::kPowerOfTwo : type, token_.cast_scales);
    } else {
      Machine::each_column(kChunkUnits, [&](int unit) { units()[unit] = gather_unit(row + begin, unit, 0); });
    }
  }

  /// A split call also fills its mailbox, since its second half may have to follow a peer to the general path
  /// when the operands are gone.
  TF_DEVICE void push(const DecodePlanner<Machine>& planner, const Task& task) const {
    const int top_k = ex_.agreed.top_k;
    const int head = task.position - decode_.row_chunks;
    Unit** records = at<Unit*>(token_.operands, 0);
    const int places = list_records(ex_, planner, task.item, records, [&](int index, Column column) {
      if (head != 0) return;
      units()[index].word[0] = column.choice;
      units()[index].word[1] = column.places;
      routes_in_plan(call_, task.item)[index] = column.route(index);
      if (TF_RARELY(call_.crossed_bytes != nullptr)) count_bytes(index, column);
    });
    const int first = (head >= 0 ? head : decode_.head_chunks + task.position) * kChunkUnits;
    const int count = head >= 0 ? top_k + (kCasts ? 0 : decode_.scale_units) - first : kChunkUnits;
    const int begin = chunk_begin(task.position, call_.row_bytes);
    std::byte* mailed = call_.half == kSend ? mailed_record(ex_, call_.base, task.item) : nullptr;
    Machine::each_column(lesser(count, kChunkUnits), [&](int index) {
      Unit unit = kCasts && head < 0 ? gather_unit(token_.buffer(), index, 0) : units()[index];
      unit.tag = ex_.tag;
      store_everywhere<Machine>(records, places, first + index, unit);
      if (mailed == nullptr) return;
      if (head < 0) return scatter_unit(unit, mailed + call_.record.cells + begin, index);
      if (first + index >= top_k)
        at<uint32_t>(mailed, call_.record.extras)[first + index - top_k] = unit.word[2];
      if (first + index < ex_.agreed.weight_width)
        at<uint32_t>(mailed, call_.record.weights)[index] = unit.word[2];
    });
    Machine::each_column(kCasts && head < 0 ? kChunkBytes / kCastGroup : 0, [&](int group) {
      const int index = begin / kCastGroup + group;
      store_everywhere<Machine>(records, places, top_k + index, {{0, 0, token_.cast_scales[group]}, ex_.tag});
      if (mailed != nullptr)
        store_scale<kEncoding>(call_, mailed_ref(call_, mailed), index, token_.cast_scales[group]);
    });
  }

 private:
  static constexpr bool kCasts = kEncoding != Encoding::kVerbatim;

  [[nodiscard]] TF_DEVICE Unit* units() const { return at<Unit>(token_.buffer(), 0); }

  TF_DEVICE void count_bytes(int index, Column column) const {
    if (column.expert() >= 0 && column.lead() == index && column.rank() != call_.rank &&
        ex_.links[column.rank()] != nullptr)
      ex_.crossed_bytes += call_.row_bytes + 4 * ex_.agreed.scale_count;
  }

  DecodeExchange<Machine>& ex_;
  const Call& call_;
  const Decode& decode_;
  const DecodeToken<Machine>& token_;
};

}  // namespace tokenferry::protocol
