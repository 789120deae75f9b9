#include "runtime/arena.hpp"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "tokenferry/error.hpp"

namespace tokenferry {
namespace {

using protocol::round_up;

constexpr std::int64_t kBlockUnit = 512;
constexpr std::int64_t kSmallestSegment = 32 << 20;
// Smaller blocks keep their pages, so that a steady loop takes no page faults.
constexpr std::int64_t kDiscardBytes = std::int64_t{1} << 30;
constexpr std::int64_t kNoGeneration = -1;

}  // namespace

Arena::Arena(std::shared_ptr<Mapping> mapping, std::int64_t begin, std::int64_t limit, Publish publish)
    : mapping_(std::move(mapping)), begin_(begin), limit_(limit), publish_(std::move(publish)), end_(begin) {}

std::shared_ptr<void> Arena::try_allocate(std::int64_t bytes, bool reusable) {
  std::int64_t offset = 0;
  std::int64_t generation = kNoGeneration;
  {
    const std::scoped_lock lock(mutex_);
    if (bytes > limit_ - begin_) return nullptr;
    bytes = round_up(std::max<std::int64_t>(bytes, 1), kBlockUnit);
    auto found = std::ranges::find_if(free_, [bytes](const auto& range) { return range.second >= bytes; });
    if (found == free_.end()) {
      if (!grow(bytes)) return nullptr;
      found = std::prev(free_.end());
    }
    offset = found->first;
    const std::int64_t left = found->second - bytes;
    free_.erase(found);
    if (left != 0) free_.emplace(offset + bytes, left);
    if (reusable) generation = generation_;
  }
  return {mapping_->base() + offset, [self = shared_from_this(), offset, bytes, generation](void* /*block*/) {
            self->release(offset, bytes, generation);
          }};
}

std::shared_ptr<void> Arena::allocate(std::int64_t bytes, bool reusable) {
  std::shared_ptr<void> block = try_allocate(bytes, reusable);
  return block ? block : mapping_->allocate_private(bytes);
}

bool Arena::grow(std::int64_t bytes) {
  if (!free_.empty() && free_.rbegin()->first + free_.rbegin()->second == end_)
    bytes -= free_.rbegin()->second;
  if (bytes > limit_ - end_) return false;
  const std::int64_t size =
      std::min(round_up(std::max(bytes, kSmallestSegment), kSegmentUnit), limit_ - end_);
  try {
    const Descriptor segment = mapping_->create(end_, size, static_cast<bool>(publish_));
    if (publish_) publish_(end_, size, segment);
  } catch (const Error&) {
    return false;  // The caller falls back to ordinary memory, which reports its own shortage.
  }
  add_free(end_, size);
  end_ += size;
  return true;
}

void Arena::add_free(std::int64_t offset, std::int64_t bytes) {
  auto next = free_.lower_bound(offset);
  if (next != free_.end() && offset + bytes == next->first) {
    bytes += next->second;
    next = free_.erase(next);
  }
  if (next != free_.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
    std::prev(next)->second += bytes;
  } else {
    free_.emplace(offset, bytes);
  }
}

void Arena::release(std::int64_t offset, std::int64_t bytes, std::int64_t generation) {
  const std::scoped_lock lock(mutex_);
  if (generation != generation_ || bytes >= kDiscardBytes) mapping_->discard(offset, bytes);
  if (generation == generation_) add_free(offset, bytes);
}

void Arena::quarantine() {
  const std::scoped_lock lock(mutex_);
  ++generation_;
  for (const auto& [offset, bytes] : free_) mapping_->discard(offset, bytes);
  free_.clear();
}

void Arena::close() {
  const std::scoped_lock lock(mutex_);
  limit_ = end_;
  publish_ = nullptr;
}

std::int64_t Arena::end() const {
  const std::scoped_lock lock(mutex_);
  return end_;
}

namespace pool {
namespace {

thread_local Arena* selected = nullptr;

struct Blocks {
  std::mutex mutex;
  std::unordered_map<void*, std::shared_ptr<void>> owners;
};

// Never destroyed: a framework may release blocks while the process exits.
Blocks& blocks() {
  static auto* instance = new Blocks;
  return *instance;
}

}  // namespace

Arena* select(Arena* arena) { return std::exchange(selected, arena); }

void* allocate(std::size_t bytes, int /*device*/, Stream /*stream*/) noexcept {
  if (selected == nullptr) return nullptr;
  try {
    // A pool releases blocks only when it is retired, and queued work may still use them then.
    std::shared_ptr<void> block = selected->allocate(static_cast<std::int64_t>(bytes), false);
    void* address = block.get();
    const std::scoped_lock lock(blocks().mutex);
    blocks().owners.emplace(address, std::move(block));
    return address;
  } catch (const std::exception&) {
    return nullptr;
  }
}

void release(void* block, std::size_t /*bytes*/, int /*device*/, Stream /*stream*/) noexcept {
  std::unique_lock lock(blocks().mutex);
  const auto owner = blocks().owners.extract(block);
  lock.unlock();
}

}  // namespace pool
}  // namespace tokenferry
