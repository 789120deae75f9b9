#include "backend/cpu/memory.hpp"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "base/checks.hpp"
#include "wire/portable.hpp"

namespace tokenferry::cpu {
namespace {

using protocol::round_up;

template <class Word>
void load(std::byte* from, void* to) {
  const Word word = std::atomic_ref(*reinterpret_cast<Word*>(from)).load();
  std::memcpy(to, &word, sizeof(word));
}

class SharedMemory final : public Mapping {
 public:
  explicit SharedMemory(std::int64_t bytes)
      : bytes_(bytes),
        base_(::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (base_ == MAP_FAILED)
      throw_errno(text("reserve ", bytes, " bytes of addresses (lower arena_bytes)").c_str());
  }
  ~SharedMemory() override { ::munmap(base_, bytes_); }

  [[nodiscard]] std::byte* base() const override { return static_cast<std::byte*>(base_); }

  Descriptor create(Range range, bool /*shared*/) override {
    Descriptor segment(::memfd_create("tokenferry", MFD_CLOEXEC));
    if (!segment || ::ftruncate(segment.get(), range.bytes) != 0) throw_errno("create shared memory");
    import(range, segment);
    return segment;
  }

  void import(Range range, const Descriptor& segment) override {
    if (::mmap(base() + range.offset, range.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
               segment.get(), 0) == MAP_FAILED) {
      throw_errno("map shared memory");
    }
  }

  void unmap(Range range) override { cover(range, PROT_NONE); }
  void plug(Range range) override { cover(range, PROT_READ | PROT_WRITE); }
  void abandon(std::vector<Range> ranges) override {
    for (const Range range : ranges) plug(range);
  }

  void discard(Range range) override {
    if (::getpid() != process_) return;  // A forked child shares these pages with its parent.
    const std::int64_t page = ::sysconf(_SC_PAGESIZE);
    const std::int64_t begin = round_up(range.offset, page);
    const std::int64_t end = range.end() / page * page;
    if (begin < end) ::madvise(base() + begin, end - begin, MADV_REMOVE);
  }

  void read(Range range, void* to) const override {
    std::byte* from = base() + range.offset;
    // A flag may be changing meanwhile.
    if (range.bytes == sizeof(std::uint64_t)) return load<std::uint64_t>(from, to);
    if (range.bytes == sizeof(std::uint32_t)) return load<std::uint32_t>(from, to);
    std::memcpy(to, from, range.bytes);
  }
  void write(Range range, const void* from) override {
    std::memcpy(base() + range.offset, from, range.bytes);
  }

  [[nodiscard]] std::shared_ptr<void> allocate_private(std::int64_t bytes) const override {
    return allocate(bytes);
  }

 private:
  /// Puts untouched private pages in the place of whatever is there. If that fails, it only stays mapped.
  void cover(Range range, int protection) const {
    std::ignore = ::mmap(base() + range.offset, range.bytes, protection,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  }

  std::int64_t bytes_;
  void* base_;
  int process_ = ::getpid();
};

}  // namespace

std::shared_ptr<void> allocate(std::int64_t bytes) {
  constexpr std::int64_t kLine = 64;
  void* block = std::aligned_alloc(kLine, round_up(bytes + 1, kLine));
  if (block == nullptr) throw Error(ErrorCode::kOutOfMemory, text("could not allocate ", bytes, " bytes"));
  return {block, std::free};
}

std::shared_ptr<Mapping> reserve_shared_memory(std::int64_t bytes) {
  return std::make_shared<SharedMemory>(bytes);
}

}  // namespace tokenferry::cpu
