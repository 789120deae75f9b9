#include "backend/backend.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "backend/cpu/net_calls.hpp"
#include "base/checks.hpp"
#include "kernels/combine/combine.hpp"
#include "kernels/dispatch/dispatch.hpp"
#include "kernels/extras/gather.hpp"
#include "kernels/plan/plan.hpp"

namespace tokenferry {
namespace cpu {
namespace {

using protocol::round_up;

std::shared_ptr<void> allocate(std::int64_t bytes) {
  constexpr std::int64_t kLine = 64;
  void* block = std::aligned_alloc(kLine, round_up(bytes + 1, kLine));
  if (block == nullptr) throw Error(ErrorCode::kOutOfMemory, text("could not allocate ", bytes, " bytes"));
  return {block, std::free};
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

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(std::function<bool()> interrupted) : interrupted_(std::move(interrupted)) {
    if (interrupted_) patience_.interrupted = &interrupted_;
  }

  [[nodiscard]] DeviceInfo info() const override {
    return {{}, ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE), 1};
  }

  void join(const Neighbours& neighbours) override {
    constexpr std::uint64_t kSpinNs = 50'000;
    if (neighbours.cores_to_spare) patience_.spin_ns = kSpinNs;
  }

  std::shared_ptr<Mapping> reserve(std::int64_t bytes) override {
    return std::make_shared<SharedMemory>(bytes);
  }
  std::shared_ptr<protocol::HostLink> make_host_link() override {
    return std::make_shared<protocol::HostLink>();
  }

  void initialise(std::byte* base, const protocol::Region& region,
                  std::span<std::byte* const> bases) override {
    std::ranges::copy(bases, protocol::at<std::byte*>(base, region.bases));  // New pages are already zero.
  }

  void span_nodes(const protocol::net::NetContext& net_context, std::byte* place,
                  std::span<const std::byte> image) override {
    net_context_ = net_context;
    std::ranges::copy(image, place);
  }
  [[nodiscard]] std::shared_ptr<void> allocate_host(std::int64_t bytes) const override {
    return allocate(bytes);
  }

  void launch(const protocol::Call& call, int /*blocks*/, Stream /*stream*/) override {
    using namespace protocol;
    Machine machine(scratch_, patience_);
    if (net_context_) return run_across_nodes(machine, call, *net_context_);
    Exchange ex(machine, call);
    const int operation = call.header.fingerprint.operation;
    if (is_barrier(operation)) {
      run_barrier(ex);
    } else if (operation == kAllGather) {
      run_gather(ex);
    } else if (operation == kPlan) {
      run_plan(ex);
    } else if (operation != kCombine) {
      call.header.fingerprint.cast != 0 ? Dispatch<Machine, true>(ex).run()
                                        : Dispatch<Machine, false>(ex).run();
    } else if (call.element == kBf16) {
      Combine<Machine, kBf16>(ex).run();
    } else {
      call.element == kFp16 ? Combine<Machine, kFp16>(ex).run() : Combine<Machine, kFp32>(ex).run();
    }
  }

  void launch(const protocol::RoutingCounts& counting, Stream /*stream*/) override {
    for (int index = 0; index < counting.experts + counting.ranks; ++index) *counting.counter(index) = 0;
    for (int token = 0; token < counting.tokens; ++token)
      counting.visit(token, [&](int index) { ++*counting.counter(index); });
  }

  void launch(const protocol::PipeCall& call, int /*blocks*/, Stream /*stream*/) override {
    const Machine machine(scratch_, patience_);
    protocol::PipeEnd(machine, call).run();
  }

  void launch(const protocol::FetchCall& call, int /*blocks*/, Stream /*stream*/) override {
    const Machine machine(scratch_, patience_);
    protocol::Fetch(machine, call).run();
  }

  void copy(void* to, const void* from, std::int64_t bytes, Stream /*stream*/) override {
    if (bytes != 0) std::memcpy(to, from, bytes);
  }

  [[nodiscard]] bool capturing(Stream /*stream*/) const override { return false; }
  [[nodiscard]] bool idle() const override { return true; }
  [[nodiscard]] bool queues_idle() const override { return true; }
  [[nodiscard]] bool idle(Stream /*stream*/) const override { return true; }

 private:
  std::function<bool()> interrupted_;
  Patience patience_;
  std::optional<protocol::net::NetContext> net_context_;
  alignas(128) std::array<std::byte, protocol::kLeastScratchBytes> scratch_{};
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(std::function<bool()> interrupted) {
  return std::make_unique<cpu::CpuBackend>(std::move(interrupted));
}

}  // namespace tokenferry
