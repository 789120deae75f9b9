#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "tokenferry/tensor.hpp"

namespace tokenferry {

/// Bytes of device memory that a rank holds.
struct MemoryUse {
  /// In the arena and in use.
  std::int64_t live = 0;
  /// In the arena and kept for later calls.
  std::int64_t idle = 0;
  /// Signals, mailbox and staging.
  std::int64_t fixed = 0;
};

class Arena;
class Group;

/// Hooks through which a framework's caching allocator gets its segments from arenas. They may change in any
/// release.
namespace unstable {

/// Where a thread's next segments come from.
struct SegmentSource {
  enum Kind : std::uint8_t {
    kSlabs,        // Addresses only: there is memory under their leases and nowhere else.
    kBacked,       // Addresses and memory.
    kOverflowing,  // The same, but ordinary memory if the arena has no room.
  };
  std::shared_ptr<Arena> arena;
  Kind kind;
  /// The bytes that it has given for each stream, in segments of more than 2 MiB.
  std::map<Stream, std::int64_t> large_bytes;
};

/// Returns the previous one. Null refuses every segment.
SegmentSource* select_segment_source(SegmentSource* source);
/// Refuses by throwing, since a framework takes null for a full device and empties its cache.
void* allocate_segment(std::size_t bytes, int device, Stream stream);
void free_segment(void* segment, std::size_t bytes, int device, Stream stream) noexcept;

/// The canary is a segment without memory. A framework frees it when it wants memory back, which trims every
/// arena on the device.
void* allocate_canary(std::size_t bytes, int device, Stream stream) noexcept;
void free_canary(void* segment, std::size_t bytes, int device, Stream stream) noexcept;
bool has_canary(int device);
/// While set, what this thread frees trims nothing. Returns the previous value.
bool set_recycling(bool recycling);

struct FrameworkHooks {
  /// Stores the calling thread's stream and returns 0.
  std::int32_t (*current_stream)(std::int32_t device, Stream* stream) = nullptr;
  /// Runs inside the framework's allocator, after the canary has trimmed the arenas.
  void (*after_canary)() = nullptr;
};
void set_framework_hooks(const FrameworkHooks& hooks);

/// A group's arena, as a framework sees it.
class ArenaAccess {
 public:
  explicit ArenaAccess(const Group& group);

  /// A block that goes back when it is dropped, or null.
  [[nodiscard]] std::shared_ptr<void> try_allocate(std::int64_t bytes) const;
  /// False while the group sleeps, and while a late peer may write to the outputs of a failed call.
  [[nodiscard]] bool usable() const;
  [[nodiscard]] bool asleep() const;
  [[nodiscard]] int device() const { return device_; }
  /// `Group::trim` for the arena alone, which does not wait for a call on another thread.
  [[nodiscard]] std::int64_t trim() const;

  /// The addresses of the slabs of `stream` that have this many bytes in a row under no lease: the lowest
  /// first, or if `by_age` the one whose last lease ended first.
  [[nodiscard]] std::vector<const void*> slabs_with_room(std::int64_t bytes, Stream stream,
                                                         bool by_age) const;
  /// How large the next slab of at least `bytes` can be made without mapping more than that needs.
  [[nodiscard]] std::int64_t mapped_room(std::int64_t bytes, Stream stream) const;
  /// Puts memory under a part of a slab. Returns the lease, or 0 if the device is full. A lease also ends
  /// when its slab is freed.
  [[nodiscard]] std::int64_t lease(const void* address, std::int64_t bytes) const;
  /// The same for the whole slab at `address`, which still counts as having room.
  [[nodiscard]] std::int64_t pin(const void* address) const;
  void end_lease(std::int64_t lease) const;
  /// The addresses of the slabs of this arena that have no lease but for pins.
  [[nodiscard]] std::vector<const void*> idle_slabs() const;
  [[nodiscard]] std::int64_t live_bytes() const;
  /// The most bytes that have been in use at once since the last call.
  [[nodiscard]] std::int64_t take_peak_bytes() const;
  [[nodiscard]] bool contains(const void* address) const;

  SegmentSource slabs;
  SegmentSource backed;
  SegmentSource overflowing;

 private:
  int device_;
};

}  // namespace unstable
}  // namespace tokenferry
