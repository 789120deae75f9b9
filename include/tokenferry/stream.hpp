// Calls that run beside the caller's own work, and the events that order them.
#pragma once

#include <memory>
#include <type_traits>
#include <utility>

#include "tokenferry/tensor.hpp"

namespace tokenferry {

/// A point in a stream; cheap to copy. On the CPU, and if default-constructed, it is always past.
class Event {
 public:
  /// Marks the end of the work queued on `stream` so far.
  static Event record(int device, Stream stream = nullptr);

  /// Makes `stream`, of the event's device, wait for it. The host does not wait.
  void wait(Stream stream = nullptr) const;
  /// Waits on the host.
  void synchronize() const;

 private:
  int device_ = kCpu;
  std::shared_ptr<void> handle_;
};

/// A high-priority stream for any of a group's calls. On the CPU they finish before they return.
class SideStream {
 public:
  explicit SideStream(int device);

  [[nodiscard]] Stream get() const { return handle_.get(); }

  /// Calls `queue(stream)`, whose work starts after `after`. Returns the event at its end, paired with its
  /// result if it has one. Keep the inputs and outputs until a stream has waited for that event.
  template <class Queue>
  auto run(const Event& after, Queue&& queue) const {
    after.wait(get());
    if constexpr (std::is_void_v<std::invoke_result_t<Queue, Stream>>) {
      std::forward<Queue>(queue)(get());
      return Event::record(device_, get());
    } else {
      auto result = std::forward<Queue>(queue)(get());
      return std::pair(std::move(result), Event::record(device_, get()));
    }
  }

 private:
  int device_;
  std::shared_ptr<void> handle_;
};

}  // namespace tokenferry
