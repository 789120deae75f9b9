// A token's record in the inbox of a rank that it chose. A source's records there ascend by token, with no
// gaps.
#pragma once

#include "kernels/decode/units.hpp"
#include "kernels/dispatch/outputs.hpp"

namespace tokenferry::protocol {

template <class Machine>
using DecodeToken = TokenRoutes<Machine, DecodeExchange<Machine>>;

/// The `ordinal`th record that `source` sends in `way` to the rank at `owner`.
template <class Machine>
TF_DEVICE Unit* record_at(const DecodeExchange<Machine>& ex, std::byte* owner, int source, int way,
                          int ordinal) {
  const int bytes =
      way == kTagged ? ex.decode.tagged_bytes : ex.agreed.top_k * static_cast<int>(sizeof(Unit));
  return at<Unit>(owner, ex.inbox_rows() + (source * ex.decode.channel_bytes + ordinal * bytes));
}

/// One choice of a token, in the two words that its unit has beside the weight.
struct alignas(8) Column {
  uint32_t choice;
  uint32_t places;

  struct Ordinals {
    int token;
    int expert;
  };
  /// The token's first and last column on the same rank, and its first with the same row.
  struct Kin {
    int lead;
    int last;
    int twin;
  };

  TF_DEVICE static Column of(int expert, int rank, int token, Ordinals ordinals, Kin kin) {
    static_assert(kMaxDecodeTokens <= 256 && kMaxDecodeRanks <= 256 && kMaxDecodeTopK <= 32);
    return {static_cast<uint32_t>(expert << 16 | (rank & 0xFF) << 8 | token),
            static_cast<uint32_t>(ordinals.token | ordinals.expert << 8 | kin.lead << 16 | kin.last << 21 |
                                  kin.twin << 26)};
  }

  [[nodiscard]] TF_DEVICE int expert() const { return static_cast<int32_t>(choice) >> 16; }  // Or -1.
  /// No rank's, if there is no expert.
  [[nodiscard]] TF_DEVICE int rank() const { return bits(choice, 8, 8); }
  [[nodiscard]] TF_DEVICE int token() const { return bits(choice, 0, 8); }
  [[nodiscard]] TF_DEVICE int token_ordinal() const { return bits(places, 0, 8); }
  [[nodiscard]] TF_DEVICE int expert_ordinal() const { return bits(places, 8, 8); }
  [[nodiscard]] TF_DEVICE int lead() const { return bits(places, 16, 5); }
  [[nodiscard]] TF_DEVICE int last() const { return bits(places, 21, 5); }
  [[nodiscard]] TF_DEVICE int twin() const { return bits(places, 26, 5); }

  [[nodiscard]] TF_DEVICE Route route(int column) const {
    const auto narrow = [](int value) { return static_cast<std::uint8_t>(value); };
    if (expert() < 0) return {-1, 0, narrow(column), narrow(column), 0, 0};
    return {expert(), narrow(rank()), narrow(lead()), narrow(twin()), token_ordinal(), expert_ordinal()};
  }

 private:
  TF_DEVICE static int bits(uint32_t word, unsigned first, unsigned count) {
    return static_cast<int>(word >> first & ((1U << count) - 1));
  }
};

/// The record of one of `owner`'s tokens in its mailbox, as the general path lays it out.
template <class Machine>
TF_DEVICE std::byte* mailed_record(const DecodeExchange<Machine>& ex, std::byte* owner, int token) {
  return owner + ex.mailbox() + token * ex.call.in_mailbox.record_bytes;
}

TF_DEVICE RowRef mailed_ref(const Call& call, std::byte* record) {
  return {record + call.record.cells, record + call.record.extras, call.dispatch.format.scale_bytes};
}

/// A scale has a unit of its own. Exponents are packed only where they are stored.
template <Encoding kEncoding>
TF_DEVICE void store_scale(const Call& call, const RowRef& to, int index, uint32_t scale) {
  if (kEncoding != Encoding::kVerbatim && call.dispatch.format.scale_type == ScaleType::kUe8m0) {
    to.scales[(index >> 2) * to.scale_step + (index & 3)] = static_cast<std::byte>(scale >> 23U);
  } else {
    *at<uint32_t>(to.scales, index * to.scale_step) = scale;
  }
}

/// One column of a token, as one rank gets it.
struct Entry {
  int source;
  int index;
  Column column;
  uint32_t weight;
  int rank;
  int token_row;   // Or -1.
  int expert_row;  // Or -1, also if the column chose another rank.
};

/// Writes an entry's small outputs; see OutputWriter for a whole token's.
TF_DEVICE void write_entry(const Call& call, std::byte* base, const Target& target, const Entry& entry) {
  const Fingerprint& agreed = call.header.fingerprint;

  const bool by_expert = agreed.by_expert != 0;
  const bool here = entry.column.rank() == entry.rank;
  const int row = by_expert ? entry.expert_row : entry.token_row;
  const bool owns =
      here && row >= 0 && entry.index == (by_expert ? entry.column.twin() : entry.column.lead());
  const int64_t cell = by_expert ? row : int64_t{row} * agreed.top_k + entry.index;
  if (target.weights != 0 && (by_expert ? owns : row >= 0))
    at<uint32_t>(base, target.weights)[cell] = here || target.mask_weights == 0 ? entry.weight : 0;
  if (target.ids != 0 && row >= 0) {
    const int id = here ? entry.column.expert() - call.placement.first_expert(entry.rank) : -1;
    if (target.id_bytes == 8) {
      at<int64_t>(base, target.ids)[cell] = id;
    } else {
      at<int32_t>(base, target.ids)[cell] = id;
    }
  }
  if (target.origins != 0 && owns) {
    int32_t* origins = at<int32_t>(base, target.origins) + row;
    origins[0] = entry.column.token();
    origins[target.layout_rows] = entry.source * 256 + entry.index;
  }
  if (target.sources == 0 || entry.token_row < 0) return;
  int32_t* sources = at<int32_t>(base, target.sources) + int64_t{entry.token_row} * (agreed.top_k + 2);
  sources[2 + entry.index] = entry.expert_row;
  if (!here || entry.index != entry.column.lead()) return;
  sources[0] = entry.source * target.source_stride + entry.column.token();
  sources[1] = entry.source * agreed.top_k + entry.column.last();
}

}  // namespace tokenferry::protocol
