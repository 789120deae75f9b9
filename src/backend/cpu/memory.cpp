#include "backend/cpu/memory.hpp"

#include <sys/mman.h>

#include <cstdlib>

#include "base/checks.hpp"
#include "wire/portable.hpp"

namespace tokenferry::cpu {
namespace {

using protocol::round_up;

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

  Descriptor create(std::int64_t offset, std::int64_t bytes, bool /*shared*/) override {
    Descriptor segment(::memfd_create("tokenferry", MFD_CLOEXEC));
    if (!segment || ::ftruncate(segment.get(), bytes) != 0) throw_errno("create shared memory");
    import(offset, bytes, segment);
    return segment;
  }

  void import(std::int64_t offset, std::int64_t bytes, const Descriptor& segment) override {
    if (::mmap(base() + offset, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, segment.get(), 0) ==
        MAP_FAILED) {
      throw_errno("map shared memory");
    }
  }

  void discard(std::int64_t offset, std::int64_t bytes) override {
    if (::getpid() != process_) return;  // A forked child shares these pages with its parent.
    const std::int64_t page = ::sysconf(_SC_PAGESIZE);
    const std::int64_t begin = round_up(offset, page);
    const std::int64_t end = (offset + bytes) / page * page;
    if (begin < end) ::madvise(base() + begin, end - begin, MADV_REMOVE);
  }

  [[nodiscard]] std::shared_ptr<void> allocate_private(std::int64_t bytes) const override {
    return allocate(bytes);
  }

 private:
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
