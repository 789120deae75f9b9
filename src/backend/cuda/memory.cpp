#include "backend/cuda/memory.hpp"

#include <unistd.h>

#include <atomic>
#include <cstring>
#include <functional>
#include <mutex>
#include <utility>

#include "backend/cuda/driver.hpp"
#include "base/checks.hpp"

namespace tokenferry::cuda {
namespace {

struct Retired {
  struct Item {
    int device;
    std::function<void()> release;
  };
  std::mutex mutex;
  std::vector<Item> items;
  std::atomic<int> guards = 0;
  int process = ::getpid();
};

// Never destroyed: tensors may be dropped while the process exits.
Retired& retired() {
  static auto* instance = new Retired;
  return *instance;
}

void retire(int device, std::function<void()> release) {
  {
    const std::scoped_lock lock(retired().mutex);
    retired().items.push_back({device, std::move(release)});
  }
  if (retired().guards == 0) free_retired_memory();
}

class DeviceMemory final : public Mapping {
 public:
  DeviceMemory(int device, std::vector<int> readers, std::int64_t bytes)
      : device_(device), readers_(std::move(readers)), bytes_(bytes) {
    const DeviceScope scope(device);
    check(driver().reserve(&base_, bytes, kSegmentUnit, 0, 0),
          "reserve device addresses (lower arena_bytes)");
  }

  ~DeviceMemory() override {
    retire(device_, [base = base_, bytes = bytes_, segments = std::move(segments_)] {
      for (const auto& [offset, size] : segments) driver().unmap(base + offset, size);
      driver().unreserve(base, bytes);
    });
  }

  [[nodiscard]] std::byte* base() const override {
    return reinterpret_cast<std::byte*>(base_);  // NOLINT(performance-no-int-to-ptr)
  }

  Descriptor create(std::int64_t offset, std::int64_t bytes, bool shared) override {
    const DeviceScope scope(device_);
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device_};
    if (shared) properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    Handle memory;
    check(driver().create(&memory.value, bytes, &properties, 0),
          text("allocate ", bytes, " bytes of device memory").c_str());
    int number = -1;
    if (shared) {
      check(driver().export_handle(&number, memory.value, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
            "share device memory");
    }
    Descriptor segment(number);
    map(offset, bytes, memory);
    return segment;
  }

  void import(std::int64_t offset, std::int64_t bytes, const Descriptor& segment) override {
    const DeviceScope scope(device_);
    Handle memory;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    void* number = reinterpret_cast<void*>(static_cast<std::intptr_t>(segment.get()));
    check(driver().import_handle(&memory.value, number, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
          "import a peer's device memory");
    map(offset, bytes, memory);
  }

  [[nodiscard]] std::shared_ptr<void> allocate_private(std::int64_t bytes) const override {
    const DeviceScope scope(device_);
    void* block = nullptr;
    check(cudaMalloc(&block, bytes), text("allocate ", bytes, " bytes of device memory").c_str());
    return {block, [device = device_](void* dropped) { retire(device, [dropped] { cudaFree(dropped); }); }};
  }

 private:
  /// A mapping keeps the memory alive after its handle is released.
  struct Handle {
    CUmemGenericAllocationHandle value = 0;
    Handle() = default;
    Handle(const Handle&) = delete;
    Handle& operator=(const Handle&) = delete;
    ~Handle() {
      if (value != 0) driver().release(value);
    }
  };

  void map(std::int64_t offset, std::int64_t bytes, const Handle& memory) {
    std::vector<CUmemAccessDesc> access;
    access.reserve(readers_.size());
    for (const int reader : readers_)
      access.push_back({{CU_MEM_LOCATION_TYPE_DEVICE, reader}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
    check(driver().map(base_ + offset, bytes, 0, memory.value, 0), "map device memory");
    const CUresult status = driver().set_access(base_ + offset, bytes, access.data(), access.size());
    if (status != CUDA_SUCCESS) driver().unmap(base_ + offset, bytes);
    check(status, "reach a peer's device memory (the GPUs need peer access)");
    segments_.emplace_back(offset, bytes);
  }

  int device_;
  std::vector<int> readers_;
  std::int64_t bytes_;
  CUdeviceptr base_ = 0;
  std::vector<std::pair<std::int64_t, std::int64_t>> segments_;
};

}  // namespace

std::shared_ptr<Mapping> reserve_device_memory(int device, std::vector<int> readers, std::int64_t bytes) {
  return std::make_shared<DeviceMemory>(device, std::move(readers), bytes);
}

std::shared_ptr<void> allocate_pinned(int device, std::int64_t bytes) {
  const DeviceScope scope(device);
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
        text("pin ", bytes, " bytes of host memory").c_str());
  return {memory, [device](void* dropped) { retire(device, [dropped] { cudaFreeHost(dropped); }); }};
}

std::shared_ptr<void> pin(int device, std::shared_ptr<void> memory, std::int64_t bytes) {
  const DeviceScope scope(device);
  void* address = memory.get();
  check(cudaHostRegister(address, bytes, cudaHostRegisterMapped | cudaHostRegisterPortable),
        text("pin ", bytes, " bytes of host memory").c_str());
  std::shared_ptr<void> pinned(address, [device, memory = std::move(memory)](void* /*dropped*/) {
    retire(device, [memory] { cudaHostUnregister(memory.get()); });
  });
  void* on_device = nullptr;
  check(cudaHostGetDevicePointer(&on_device, address, 0), "map host memory to the device");
  return {std::move(pinned), on_device};
}

std::shared_ptr<protocol::HostLink> make_pinned_link(int device) {
  const std::shared_ptr<void> memory = allocate_pinned(device, sizeof(protocol::HostLink));
  return {memory, new (memory.get()) protocol::HostLink{}};
}

void free_retired_memory() {
  if (::getpid() != retired().process) return;  // CUDA does not survive a fork.
  std::unique_lock lock(retired().mutex);
  const std::vector<Retired::Item> items = std::exchange(retired().items, {});
  lock.unlock();
  for (const Retired::Item& item : items) {
    try {
      const DeviceScope scope(item.device);
      check(cudaDeviceSynchronize(), "wait for the device");
      item.release();
    } catch (const Error&) {
      // A graph is being captured, or the process is ending. The next attempt may succeed.
      const std::scoped_lock again(retired().mutex);
      retired().items.push_back(item);
    }
  }
}

ThreadRankGuard::ThreadRankGuard() { ++retired().guards; }

ThreadRankGuard::~ThreadRankGuard() {
  if (--retired().guards == 0) free_retired_memory();
}

}  // namespace tokenferry::cuda
