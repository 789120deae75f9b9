// A warp turns chunks of rows into units, and back. `units` is always where the row's first chunk would lie.
#pragma once

#include "kernels/decode/exchange.hpp"

namespace tokenferry::protocol {

/// Reads the words of one unit of a chunk.
TF_DEVICE Unit gather_unit(const std::byte* chunk, int unit, uint32_t tag) {
  Unit gathered{{}, tag};
  for (int word = 0; word < 3; ++word)
    gathered.word[word] = load_bits<uint32_t>(chunk + 4 * unit + 4 * word * kChunkUnits);
  return gathered;
}

TF_DEVICE void scatter_unit(const Unit& from, std::byte* chunk, int unit) {
  for (int word = 0; word < 3; ++word) store_bits(chunk + 4 * unit + 4 * word * kChunkUnits, from.word[word]);
}

/// Sends up to kChunksInFlight chunks of a row, from the `first` on.
template <class Machine>
TF_DEVICE void send_units(const DecodeExchange<Machine>& ex, const std::byte* row, int first, Unit* units) {
  const int chunks = ex.decode.row_chunks - first;
  Machine::each_column(kChunkUnits, [&](int unit) {
    Unit loaded[kChunksInFlight];
    for (int i = 0; i < kChunksInFlight; ++i)
      loaded[i] = gather_unit(row + chunk_begin(first + i, ex.call.row_bytes), unit, ex.tag);
    Unit* to = units + (first * kChunkUnits + unit);
    for (int i = 0; i < kChunksInFlight; ++i) {
      if (i < chunks) Machine::store_unit(to + i * kChunkUnits, loaded[i]);
    }
  });
}

/// Loads the first `count` of `units` together, until all have come or the wait has failed. `place(i)` says
/// where one lies, and `peer(i)` who sends it.
template <int kMost, class Machine, class Place, class Peer>
TF_DEVICE void receive_units(DecodeExchange<Machine>& ex, Unit (&units)[kMost], int count, Place place,
                             Peer peer) {
  TF_ROLLED
  for (int tries = 1;; ++tries) {
    for (int i = 0; i < kMost; ++i) {
      units[i].tag = ex.tag;
      if (i < count) units[i] = Machine::template load_unit<false>(place(i));
    }
    uint32_t differences = 0;
    for (const Unit& unit : units) differences |= unit.tag ^ ex.tag;
    if (differences == 0) return;
    if (TF_RARELY(tries >= Machine::kSpins)) {
      TF_ROLLED
      for (int i = 0; i < lesser(count, kMost); ++i) {
        if (!ex.await(place(i), peer(i))) return;
      }
    }
  }
}

/// Writes up to kChunksInFlight chunks that `source` sent, from the `first` on, to the rows of `places`.
template <class Machine>
TF_DEVICE void unpack_units(DecodeExchange<Machine>& ex, int source, const Unit* units, int first,
                            const RowRef* places, int count) {
  const int chunks = ex.decode.row_chunks - first;
  Machine::each_column(kChunkUnits, [&](int unit) {
    const Unit* from = units + (first * kChunkUnits + unit);
    Unit loaded[kChunksInFlight]{};
    receive_units(
        ex, loaded, chunks, [&](int i) { return from + i * kChunkUnits; }, [&](int /*i*/) { return source; });
    TF_ROLLED
    for (int place = 0; place < count; ++place) {
      std::byte* row = places[place].row;
      for (int i = 0; i < kChunksInFlight; ++i) {
        if (i < chunks) scatter_unit(loaded[i], row + chunk_begin(first + i, ex.call.row_bytes), unit);
      }
    }
  });
}

}  // namespace tokenferry::protocol
