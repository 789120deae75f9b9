// Finds a place in the message buffer for each payload that arrives. Senders cannot, since each knows only
// its own size.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "comm/net/context.hpp"

namespace tokenferry::net {

/// A slot serves one call at a time, and fills from its end.
class MessageSlots {
 public:
  explicit MessageSlots(std::int64_t slot_bytes) : slot_bytes_(slot_bytes) {}

  /// Gives a call its slot. Returns the call that loses its payloads to that, or 0.
  std::uint64_t open(std::uint64_t epoch) {
    Slot& slot = slot_for(epoch);
    if (slot.epoch == epoch) return 0;
    slot.free_bytes = slot_bytes_;
    return std::exchange(slot.epoch, epoch);
  }

  /// Places a payload in an open slot, no lower than its sender allows.
  protocol::net::MessageSpan place(std::uint64_t epoch, protocol::net::MessageSpan sent) {
    Slot& slot = slot_for(epoch);
    if (sent.offset() + sent.bytes() > slot.free_bytes) return {protocol::net::MessageSpan::kUndelivered, 0};
    slot.free_bytes -= sent.bytes();
    return protocol::net::MessageSpan::at(slot.free_bytes, sent.bytes());
  }

 private:
  struct Slot {
    std::uint64_t epoch = 0;
    std::int64_t free_bytes = 0;
  };

  Slot& slot_for(std::uint64_t epoch) { return slots_.at(epoch % protocol::kCallSlots); }

  std::int64_t slot_bytes_;
  std::array<Slot, protocol::kCallSlots> slots_;
};

}  // namespace tokenferry::net
