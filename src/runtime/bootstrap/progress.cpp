// What the flags in the ranks' regions say about calls that may still touch another rank's memory.
#include "comm/waiting.hpp"
#include "runtime/bootstrap/peers.hpp"
#include "tokenferry/error.hpp"

namespace tokenferry {
namespace {

using protocol::Control;

template <class Word>
Word read(const Mapping& mapping, std::int64_t offset) {
  Word word{};
  mapping.read({offset, sizeof(word)}, &word);
  return word;
}

std::uint64_t finished_epoch(const Mapping& mapping) {
  return read<std::uint64_t>(mapping, offsetof(Control, epoch));
}

std::int64_t arrival_flag(const protocol::Region& region, std::int64_t ranks, std::int64_t slot, int from) {
  return region.arrived + (slot * ranks + from) * std::int64_t{sizeof(std::uint64_t)};
}

}  // namespace

bool Peers::inside_call(int rank) const {
  if (gone(rank)) return false;
  const Mapping& theirs = *peers_[rank].mapping;
  const std::uint64_t next = protocol::next_epoch(finished_epoch(theirs));
  const std::int64_t flag = arrival_flag(layout_.region, std::ssize(peers_), protocol::slot_of(next), rank);
  return protocol::reached(read<std::uint64_t>(theirs, flag), protocol::stamp(next)) ||
         read<std::uint64_t>(theirs, offsetof(Control, begun)) == next;
}

// A peer that has yet to announce a call that this rank gave up on finds the word of that, and moves no rows.
// So only one that is inside such a call matters.
bool Peers::quiet() const {
  if (layout_.spans_nodes) return true;  // There, each rank writes its own outputs.
  try {
    const Mapping& own = *peers_[rank_].mapping;
    const std::uint64_t ended_here = finished_epoch(own);
    // A call is failing, and the word is not out yet.
    if (read<std::uint32_t>(own, offsetof(Control, failed)) ==
        protocol::failure_mark(protocol::next_epoch(ended_here)))
      return false;
    const std::scoped_lock slots(slots_mutex_);
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      if (rank != rank_ && peers_[rank].member && !gone(rank) &&
          finished_epoch(*peers_[rank].mapping) < ended_here && inside_call(rank))
        return false;
    }
    return true;
  } catch (const Error&) {
    return false;  // The next call reports a broken device.
  }
}

void Peers::release_gone(bool keep_arenas) {
  const std::scoped_lock slots(slots_mutex_);
  Mapping& own = *peers_[rank_].mapping;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    std::unique_lock lock(mutex_);
    if (!peer.lost || peer.released) continue;
    const bool has_region = peer.region_mapped && peer.member;
    lock.unlock();
    // A peer may leave once it has sent its rows, which lie in its own region.
    if (has_region && finished_epoch(*peer.mapping) > finished_epoch(own)) continue;
    // Whatever still counts on those rows must fail, and not read the sink.
    constexpr std::uint64_t kNever = 0;
    constexpr protocol::Packet kNoHeader{};
    const auto ranks = static_cast<int>(peers_.size());
    for (int slot = 0; slot < protocol::kCallSlots; ++slot) {
      own.write({arrival_flag(layout_.region, ranks, slot, rank), sizeof(kNever)}, &kNever);
      const std::int64_t header = protocol::message_slot(layout_.region, ranks, slot) +
                                  rank * std::int64_t{sizeof(protocol::Message)};
      if (protocol::packet_room(layout_.region, ranks) > 0)
        own.write({header, sizeof(kNoHeader)}, &kNoHeader);
    }
    // Calls go on signalling a rank until it is masked.
    peer.mapping->plug({0, layout_.fixed_bytes});
    if (!keep_arenas) peer.mapping->unmap({layout_.fixed_bytes, peer.capacity - layout_.fixed_bytes});
    lock.lock();
    peer.released = true;
  }
}

}  // namespace tokenferry
