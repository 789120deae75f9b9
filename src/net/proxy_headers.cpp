// How a proxy sends and receives a call's header, and the payload that goes with it.
//
// Both travel as one eager message, which needs no word from the receiver first. It ends with the stamp of
// the call that has the sender's slot. That is read last, so it shows whether a later call wrote over a
// message that had stalled.
//
// The receiver copies such a payload twice, and cannot copy it to GPU memory. So a payload may instead
// precede its header as kPayload, which the receiver fetches straight to its place. The header then leaves
// only after that, so that its stamp still covers the payload.
#include <algorithm>
#include <cstring>

#include "comm/waiting.hpp"
#include "net/proxy.hpp"

namespace tokenferry::net {
namespace {

using namespace protocol::net;
using protocol::slot_of;

constexpr std::int64_t kStampBytes = sizeof(Flag::stamp);

}  // namespace

void Proxy::send_header(const Put& put) {
  const MessageSpan payload = MessageSpan::of(put.flag.value);
  if (!setup_.headers.holds(put.to, put.bytes) || !setup_.message_buffer.holds(put.from, payload.bytes()))
    return;
  Outgoing* ahead = nullptr;
  if (payload.bytes() > setup_.most_eager_bytes)
    ahead = send({put.peer, kPayload, put.flag, put.from, 0, payload.bytes()},
                 {setup_.message_buffer, put.from, nullptr});
  Outgoing* message = address(put, nullptr);
  if (message == nullptr) return;
  traffic_.bytes += kStampBytes + (ahead == nullptr ? payload.bytes() : 0);
  if (ahead == nullptr) return release_header(*message, true);
  ahead->header = message;
  message->held = true;
}

void Proxy::release_header(Outgoing& message, bool with_payload) {
  message.held = false;
  if (peers_[message.peer].failed) return;
  const Put& put = message.envelope.put;
  std::size_t parts = 0;
  const auto add = [&](void* data, std::int64_t bytes) {
    if (bytes != 0) message.parts.at(parts++) = {data, static_cast<std::size_t>(bytes)};
  };
  add(setup_.headers.data + put.to, put.bytes);
  if (with_payload) add(setup_.message_buffer.data + put.from, MessageSpan::of(put.flag.value).bytes());
  add(&flag_of(slot_of(epoch_of(put)), setup_.rank, kPayload).stamp, kStampBytes);
  message.request = transport_.send_eagerly(message.peer, std::as_bytes(std::span(&message.envelope, 1)),
                                            std::span(message.parts).first(parts));
}

bool Proxy::is_whole_header(const Put& put, const Body& body) const {
  if (!body.here || !setup_.headers.holds(put.to, put.bytes)) return false;
  const std::int64_t attached = body.bytes - put.bytes - kStampBytes;
  return attached == 0 ||
         (attached == MessageSpan::of(put.flag.value).bytes() && !setup_.message_buffer.on_device);
}

/// Whether the slot of a call has gone to a later one, which a late peer must not disturb.
bool Proxy::is_past(std::uint64_t epoch) const {
  constexpr std::uint64_t kHorizon = 1U << 16U;
  return epoch_ - epoch - 2 < kHorizon;
}

std::optional<Place> Proxy::place_payload(const Put& put) {
  const std::uint64_t epoch = epoch_of(put);
  const std::int64_t slot = slot_of(epoch);
  MessageSpan& payload = peers_[put.peer].payload = {MessageSpan::kUndelivered, 0};
  if (is_past(epoch)) return {};
  const std::uint64_t evicted = message_slots_.open(epoch);
  // A call that is still reading the slot finds these changed when it ends, and fails.
  for (int rank = 0; evicted != 0 && rank < std::ssize(peers_); ++rank) {
    const std::atomic_ref claim(flag_of(slot, rank, kPayload).stamp);
    if (remote(rank) && claim.load() == protocol::stamp(evicted)) claim.store(0);
  }
  const MessageSpan sent = MessageSpan::of(put.flag.value);
  payload = sent.size == 0 ? MessageSpan{} : message_slots_.place(epoch, sent);
  std::atomic_ref(flag_of(slot, put.peer, kPayload).stamp).store(put.flag.stamp);
  if (payload.size == 0) return {};
  return Place{setup_.message_buffer, slot * setup_.context.message_slot_bytes + payload.offset(), nullptr};
}

void Proxy::unpack_header(Incoming& message) {
  Put& put = message.put;
  const auto* head = static_cast<const std::byte*>(message.body.handle);
  const std::int64_t attached = message.body.bytes - put.bytes - kStampBytes;
  std::uint64_t last_stamp = 0;
  std::memcpy(&last_stamp, head + put.bytes + attached, kStampBytes);
  message.dropped = last_stamp != put.flag.stamp || is_past(epoch_of(put));
  if (!message.dropped) {
    const bool came_apart = attached != MessageSpan::of(put.flag.value).bytes();
    if (const std::optional<Place> place = came_apart ? std::nullopt : place_payload(put)) {
      std::memcpy(place->area.data + place->offset, head + put.bytes, attached);
      traffic_.copied_bytes += attached;
    }
    std::memcpy(setup_.headers.data + put.to, head, put.bytes);
    put.flag.value = peers_[put.peer].payload.value();
  }
  transport_.drop(message.body);
}

}  // namespace tokenferry::net
