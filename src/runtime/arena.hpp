#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "backend/backend.hpp"

namespace tokenferry {

/// Hands out the part of a rank's memory that follows its fixed region, and grows it on demand.
/// Blocks keep the arena alive, so they outlive the group.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  /// Offers a new segment to the peers.
  using Publish = std::function<void(std::int64_t offset, std::int64_t bytes, const Descriptor& segment)>;

  /// `publish` is empty if no peer lives in another process.
  Arena(std::shared_ptr<Mapping> mapping, std::int64_t begin, std::int64_t limit, Publish publish);

  /// Returns null if the arena is full. A block that is not `reusable` is never handed out again.
  std::shared_ptr<void> try_allocate(std::int64_t bytes, bool reusable = true);
  /// Falls back to ordinary memory.
  std::shared_ptr<void> allocate(std::int64_t bytes, bool reusable = true);

  /// Never again hands out memory that has been in use, since a late sender may still write to it.
  void quarantine();
  /// Stops growing.
  void close();

  /// The offset up to which memory is mapped.
  [[nodiscard]] std::int64_t end() const;

 private:
  bool grow(std::int64_t bytes);
  void add_free(std::int64_t offset, std::int64_t bytes);
  void release(std::int64_t offset, std::int64_t bytes, std::int64_t generation);

  std::shared_ptr<Mapping> mapping_;
  std::int64_t begin_;
  std::int64_t limit_;
  Publish publish_;
  mutable std::mutex mutex_;
  std::int64_t end_;
  std::int64_t generation_ = 0;
  std::map<std::int64_t, std::int64_t> free_;  // Offset to size; neighbours are merged.
};

/// Allocation hooks for a framework's caching allocator. They serve the arena that the thread selected.
namespace pool {
/// Returns the previous selection.
Arena* select(Arena* arena);
void* allocate(std::size_t bytes, int device, Stream stream) noexcept;
void release(void* block, std::size_t bytes, int device, Stream stream) noexcept;
}  // namespace pool

}  // namespace tokenferry
