// The slots and flags of a pipeline's channels to other nodes.
#pragma once

#include <span>
#include <utility>

#include "net/service.hpp"

namespace tokenferry::net {

/// A put copies bytes from one rank's slots to another's, and then raises the flag that its signal numbers.
class Slots final : public Service {
 public:
  /// `flags` lie in `host_memory`.
  Slots(Place slots, std::shared_ptr<void> host_memory, std::span<protocol::net::Flag> flags)
      : memory_(std::move(slots.owner)), host_memory_(std::move(host_memory)), flags_(flags) {
    area = slots.area;
  }

  void posted(const Put& put, const Send& send) override {
    if (area.holds(put.from, put.bytes)) send(put, {area, put.from, shared_from_this()});
  }

  std::optional<Place> place_for(const Put& put) override {
    if (put.signal < 0 || put.signal >= std::ssize(flags_) || !area.holds(put.to, put.bytes)) return {};
    return Place{area, put.to, shared_from_this()};
  }

  bool landed(const Put& put, const Place& /*place*/, const Send& /*send*/) override {
    raise_flag(flags_[put.signal], put.flag);
    return true;
  }

 private:
  std::shared_ptr<void> memory_;
  std::shared_ptr<void> host_memory_;
  std::span<protocol::net::Flag> flags_;
};

}  // namespace tokenferry::net
