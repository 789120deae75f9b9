#include "backend/backend.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <optional>
#include <set>
#include <thread>

#include "backend/cuda/driver.hpp"
#include "backend/cuda/kernels.hpp"
#include "backend/cuda/memory.hpp"
#include "base/checks.hpp"
#include "base/environment.hpp"
#include "base/gpu_links.hpp"

namespace tokenferry {
namespace cuda {
namespace {

using protocol::Call;
using protocol::Encoding;

/// Left for the kernels' static shared memory.
constexpr int kStaticSharedBytes = 128;
/// What a block can have on sm_86, sm_89 and sm_120.
constexpr int kLeastSharedKib = 99;

cudaStream_t as_cuda(Stream stream) { return static_cast<cudaStream_t>(stream); }

bool finished(cudaError_t status) {
  if (status == cudaErrorNotReady) return false;
  check(status, "wait for the device");
  return true;
}

cudaError_t copy_as_batch(void* to, const void* from, std::size_t bytes, cudaStream_t stream) {
  cudaMemcpyAttributes attributes{};
  attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
  attributes.flags = cudaMemcpyFlagPreferOverlapWithCompute;
  std::size_t first = 0;
#if CUDART_VERSION >= 13000
  const cudaError_t status = cudaMemcpyBatchAsync(&to, &from, &bytes, 1, &attributes, &first, 1, stream);
#else
  std::size_t failed = 0;
  auto* source = const_cast<void*>(from);
  const cudaError_t status =
      cudaMemcpyBatchAsync(&to, &source, &bytes, 1, &attributes, &first, 1, &failed, stream);
#endif
  if (status != cudaErrorCallRequiresNewerDriver) return status;
  static_cast<void>(cudaGetLastError());
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

/// Orders calls that are made on different streams.
class Chain {
 public:
  Chain() { check(cudaEventCreateWithFlags(&last_, cudaEventDisableTiming), "create an event"); }
  Chain(const Chain&) = delete;
  Chain& operator=(const Chain&) = delete;
  ~Chain() { cudaEventDestroy(last_); }

  /// `capture` names the graph being captured, or is 0. Events do not reach from one into another.
  void wait_for_last(cudaStream_t stream, unsigned long long capture) const {
    if (stream_ && *stream_ != stream && capture_ == capture)
      check(cudaStreamWaitEvent(stream, last_), "order two calls");
  }

  void extend(cudaStream_t stream, unsigned long long capture) {
    check(cudaEventRecord(last_, stream), "record an event");
    stream_ = stream;
    capture_ = capture;
  }

  [[nodiscard]] bool idle() const { return finished(cudaEventQuery(last_)); }

 private:
  cudaEvent_t last_ = nullptr;
  std::optional<cudaStream_t> stream_;
  unsigned long long capture_ = 0;
};

/// Events do not reach into a graph, so captured calls have a chain of their own.
struct Chains {
  Chain eager;
  Chain captured;
};

/// What a device needs before its kernels may read what a network card wrote to its memory.
struct RemoteWrites {
  bool possible = false;
  bool need_flush = false;

  static RemoteWrites of(const cudaDeviceProp& properties) {
    const bool ordered = properties.gpuDirectRDMAWritesOrdering >= cudaGPUDirectRDMAWritesOrderingOwner;
    const bool flushes =
        (properties.gpuDirectRDMAFlushWritesOptions & cudaFlushGPUDirectRDMAWritesOptionHost) != 0;
    const bool supported = properties.gpuDirectRDMASupported != 0;
    return {supported && (ordered || flushes), supported && !ordered};
  }
};

class CudaBackend final : public Backend {
 public:
  /// The device must be current.
  explicit CudaBackend(int device) : device_(device) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device), "query the device");
    Checker("Group", device)
        .require(properties.major >= 8, "device ", device_name(device), " has compute capability ",
                 properties.major, ".", properties.minor, "; the least is 8.0");
    std::memcpy(info_.uuid.data(), properties.uuid.bytes, info_.uuid.size());
    info_.memory_bytes = static_cast<std::int64_t>(properties.totalGlobalMem);
    // This attribute follows the limits of MPS.
    check(cudaDeviceGetAttribute(&info_.sms, cudaDevAttrMultiProcessorCount, device), "query the device");
    check(cudaDeviceGetPCIBusId(info_.bus_id.data(), static_cast<int>(info_.bus_id.size()), device),
          "query the device");
    const int shared_kib = static_cast<int>(properties.sharedMemPerBlockOptin) / 1024;
    scratch_bytes_ = environment_integer("TOKENFERRY_SIMULATE_SHARED_KIB", kLeastSharedKib, shared_kib)
                             .value_or(shared_kib) *
                         1024 -
                     kStaticSharedBytes;
    load_kernels({barrier_entry(), plan_entry(), routing_counts_entry(), dispatch_entry(Encoding::kVerbatim),
                  dispatch_entry(Encoding::kE4m3), combine_entry(protocol::kBf16),
                  combine_entry(protocol::kFp16), combine_entry(protocol::kFp32), gather_entry(),
                  pipeline_entry(), fetch_entry()});
    load_low_latency_kernels();
    load_kernels({dispatch_entry(Encoding::kMicroscaled), combine_entry(protocol::kCastBf16),
                  arrange_scales_entry(), await_signals_entry(), signalled_combine_entry()});
    load_kernels({balance_entry(false), move_entry(false), place_entry()});
    load_kernels({raised_failure_entry(), disowned_call_entry(), dropped_choices_entry()});
    remote_writes_ = RemoteWrites::of(properties);
  }

  [[nodiscard]] DeviceInfo info() const override { return info_; }

  [[nodiscard]] Fabric fabric(bool asked) const override {
    Fabric found{nvlink_clique(info_.bus_id.data()), "", asked};
    try {
      try_fabric_handle(device_);
    } catch (const Error& error) {
      found.obstacle = text("cannot make fabric handles (", error.what(),
                            "); they need nvidia-imex and a channel in /dev/nvidia-caps-imex-channels");
    }
    return found;
  }

  [[nodiscard]] bool reaches(int device) const override {
    int possible = 1;
    if (device != device_) check(cudaDeviceCanAccessPeer(&possible, device_, device), "query peer access");
    return possible != 0;
  }

  void join(const Neighbours& neighbours) override {
    free_retired_memory();
    if (neighbours.devices_in_process.size() > 1) guard_.emplace();
    on_fabric_ = neighbours.on_fabric;
    has_low_latency_ =
        starts_early_ && environment_integer("TOKENFERRY_SIMULATE_PCIE", 0, 1) != 1 &&
        std::ranges::all_of(neighbours.gpus, [this](const auto& gpu) { return has_atomics_with(gpu); });
    readers_ = neighbours.readers;
    std::ranges::sort(readers_);
    readers_.erase(std::ranges::unique(readers_).begin(), readers_.end());
  }

  bool add_neighbour(const std::string& gpu) override {
    if (!has_low_latency_ || has_atomics_with(gpu)) return true;
    if (ever_captured_) return false;
    has_low_latency_ = false;
    return true;
  }

  std::shared_ptr<Mapping> reserve(std::int64_t bytes) override {
    return reserve_device_memory(device_, readers_, bytes, on_fabric_);
  }
  std::shared_ptr<protocol::HostLink> make_host_link() override { return make_pinned_link(device_); }

  void initialise(std::byte* base, const protocol::Region& region,
                  std::span<std::byte* const> bases) override {
    const DeviceScope scope(device_);
    const char* action = "initialise device memory";
    check(cudaMemsetAsync(base, 0, region.staging, cudaStreamPerThread), action);
    check(cudaMemcpyAsync(base + region.bases, static_cast<const void*>(bases.data()), bases.size_bytes(),
                          cudaMemcpyHostToDevice, cudaStreamPerThread),
          action);
    check(cudaStreamSynchronize(cudaStreamPerThread), action);
  }

  void span_nodes(const protocol::net::NetContext& net_context, std::byte* place,
                  std::span<const std::byte> image) override {
    const DeviceScope scope(device_);
    net_context_ = net_context;
    load_kernels({balance_entry(true), move_entry(true)});
    load_kernels({net_barrier_entry(), net_plan_entry(), net_dispatch_entry(Encoding::kVerbatim),
                  net_dispatch_entry(Encoding::kE4m3), net_dispatch_entry(Encoding::kMicroscaled),
                  net_combine_entry(protocol::kBf16), net_combine_entry(protocol::kFp16),
                  net_combine_entry(protocol::kFp32), net_combine_entry(protocol::kCastBf16)});
    const char* action = "initialise device memory";
    check(cudaMemcpyAsync(place, image.data(), image.size(), cudaMemcpyHostToDevice, cudaStreamPerThread),
          action);
    check(cudaStreamSynchronize(cudaStreamPerThread), action);
  }

  [[nodiscard]] std::shared_ptr<void> allocate_host(std::int64_t bytes) const override {
    return allocate_pinned(device_, bytes);
  }

  [[nodiscard]] std::shared_ptr<void> expose(std::shared_ptr<void> memory,
                                             std::int64_t bytes) const override {
    return pin(device_, std::move(memory), bytes);
  }

  void with_device(const std::function<void()>& work) const override {
    const DeviceScope scope(device_);
    work();
  }

  [[nodiscard]] bool accepts_rdma() const override { return remote_writes_.possible; }

  // Only this device's kernels read what the network writes, so its own scope is enough.
  [[nodiscard]] bool order_remote_writes() const override {
    return !remote_writes_.need_flush ||
           cudaDeviceFlushGPUDirectRDMAWrites(cudaFlushGPUDirectRDMAWritesTargetCurrentDevice,
                                              cudaFlushGPUDirectRDMAWritesToOwner) == cudaSuccess;
  }

  // Ranks that are threads already avoid whatever waits for the device, and could keep each other from
  // launching.
  void make_launches_blocking() override { blocking_ = !guard_; }

  [[nodiscard]] int resident_blocks(Stream stream) const override {
    return confined_sms(device_, as_cuda(stream)).value_or(info_.sms);
  }

  [[nodiscard]] int low_latency_shared_bytes() const override {
    return has_low_latency_ ? scratch_bytes_ : 0;
  }

  void launch(const Call& call, int blocks, Stream stream) override {
    const int operation = call.header.fingerprint.operation;
    const bool only_signals = protocol::is_barrier(operation) || operation == protocol::kAllGather;
    in_order(collectives_, stream, [&] {
      const protocol::RowSignals& signals = call.combine.signals;
      if (signals.counters != nullptr && call.half != protocol::kReceive) {
        if (signals.blocks != 0) {
          return start(signalled_combine_entry(), call, signals.blocks, threads_for(call), scratch_bytes_,
                       stream, starts_early_);
        }
        start(await_signals_entry(), call, 1, 32, 0, stream, false);
      }
      if (const auto shared_bytes = static_cast<int>(call.low_latency.shared_bytes); shared_bytes != 0) {
        const auto kind = protocol::LowLatencyKind::of(call);
        return start(operation == protocol::kCombine ? low_latency_combine_entry(kind)
                                                     : low_latency_dispatch_entry(kind),
                     call, blocks, protocol::kLowLatencyThreads, shared_bytes, stream, true);
      }
      start(entry_for(call), call, blocks, only_signals ? kBlockThreads : threads_for(call),
            only_signals ? reserved_bytes(call) : scratch_bytes_, stream, starts_early_);
      if (call.dispatch.arranged_scales.first != 0)
        start(arrange_scales_entry(), call, blocks, kBlockThreads, 0, stream, starts_early_);
    });
  }

  void launch(const protocol::BalanceCall& call, int blocks, Stream stream) override {
    start_in_order(balance_entry(net_context_.has_value()), call, blocks, scratch_bytes_, stream);
  }

  void launch(const protocol::PlaceCall& call, int blocks, Stream stream) override {
    start_in_order(place_entry(), call, blocks, 0, stream);
  }

  void launch(const protocol::MoveCall& call, int blocks, Stream stream) override {
    start_in_order(move_entry(net_context_.has_value()), call, blocks, scratch_bytes_, stream);
  }

  void launch(const protocol::RaisedFailure& job, Stream stream) override {
    in_order(collectives_, stream, [&] { start(raised_failure_entry(), job, 1, 1, 0, stream, false); });
  }

  void launch(const protocol::DisownedCall& job, Stream stream) override {
    in_order(collectives_, stream,
             [&] { start(disowned_call_entry(), job, 1, kBlockThreads, 0, stream, false); });
  }

  void launch(const protocol::DroppedChoices& job, Stream stream) override {
    if (job.tokens == 0) return;
    const DeviceScope scope(device_);
    start(dropped_choices_entry(), job, protocol::ceil_div(job.tokens, kBlockThreads), kBlockThreads, 0,
          stream, false);
  }

  void launch(const protocol::PipeCall& call, int blocks, Stream stream) override {
    // A single warp that only waits leaves its SM to other kernels.
    const int threads = (call.steps & protocol::kMoveBytes) != 0 ? kBlockThreads : 32;
    in_order(queues_.at(call.p2p.queue), stream,
             [&] { start(pipeline_entry(), call, blocks, threads, 0, stream, false); });
  }

  void launch(const protocol::FetchCall& call, int blocks, Stream stream) override {
    in_order(queues_.at(call.p2p.queue), stream,
             [&] { start(fetch_entry(), call, blocks, kBlockThreads, 0, stream, false); });
  }

  void launch(const protocol::RoutingCounts& job, Stream stream) override {
    // One block needs no cleared counters, which saves more than its few further steps cost.
    const int64_t choices = int64_t{job.tokens} * job.top_k;
    const auto wanted =
        choices <= protocol::kChoicesPerPlanner ? 1 : protocol::ceil_div<int64_t>(choices, kBlockThreads);
    const auto blocks = static_cast<int>(std::min<int64_t>(wanted, info_.sms));
    const DeviceScope scope(device_);
    const auto clear = [&](int* counts, int size) {
      if (blocks > 1 && size != 0)
        check(cudaMemsetAsync(counts, 0, sizeof(int) * size, as_cuda(stream)), "clear the counts");
    };
    clear(job.per_expert, job.experts);
    clear(job.per_rank, job.ranks);
    clear(job.per_node, job.counters() - job.experts - job.ranks);
    start(routing_counts_entry(), job, blocks, kBlockThreads, 4 * job.counters(), stream,
          starts_early_ && blocks == 1);
  }

  void copy(void* to, const void* from, std::int64_t bytes, Stream stream) override {
    if (bytes == 0) return;
    const DeviceScope scope(device_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_cuda(stream)), "copy memory");
  }

  // Within one device, an ordinary copy is a kernel. Only a batch can ask for the copy engines, which drivers
  // grant from CUDA 13.1 on, and a batch cannot be captured.
  void copy_without_sms(void* to, const void* from, std::int64_t bytes, Stream stream) override {
    if (bytes == 0 || capturing(stream)) return copy(to, from, bytes, stream);
    const DeviceScope scope(device_);
    // Nor can it take the legacy stream, which keeps its order with the thread's own.
    const bool legacy = stream == nullptr || as_cuda(stream) == cudaStreamLegacy;
    check(copy_as_batch(to, from, bytes, legacy ? cudaStreamPerThread : as_cuda(stream)), "copy memory");
  }

  [[nodiscard]] bool capturing(Stream stream) const override {
    const DeviceScope scope(device_);
    return capture_of(stream) != 0;
  }

  [[nodiscard]] bool ever_captured() const override { return ever_captured_; }

  [[nodiscard]] bool idle() const override {
    const DeviceScope scope(device_);
    return collectives_.eager.idle();
  }

  [[nodiscard]] bool queues_idle() const override {
    const DeviceScope scope(device_);
    return std::ranges::all_of(queues_, [](const Chains& queue) { return queue.eager.idle(); });
  }

  [[nodiscard]] bool idle(Stream stream) const override {
    const DeviceScope scope(device_);
    return finished(cudaStreamQuery(as_cuda(stream)));
  }

 private:
  /// Only then does a packet of 16 bytes arrive whole. CUDA answers for the GPUs that this process sees.
  [[nodiscard]] bool has_atomics_with(const std::string& gpu) const {
    int peer = 0;
    if (cudaDeviceGetByPCIBusId(&peer, gpu.c_str()) != cudaSuccess) {
      cudaGetLastError();
      return joined_by_nvlink(info_.bus_id.data(), gpu).value_or(false);
    }
    int native = 1;
    if (peer != device_)
      check(cudaDeviceGetP2PAttribute(&native, cudaDevP2PAttrNativeAtomicSupported, device_, peer),
            "query peer atomics");
    return native != 0;
  }

  /// A kernel loaded at its first launch could wait behind a peer's, which waits for it.
  void load_kernels(std::initializer_list<const void*> entries) {
    for (const void* entry : entries) {
      cudaFuncAttributes attributes{};
      check(cudaFuncGetAttributes(&attributes, entry), "load the kernels");
      starts_early_ = attributes.ptxVersion >= 90;
      check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, scratch_bytes_),
            "load the kernels");
    }
  }

  void load_low_latency_kernels() {
    using namespace protocol;
    std::set<const void*> entries;
    for (const Half half : {kSend, kReceive, kWhole}) {
      for (const Offer way : {kSendsPackets, kReachable, kPushes}) {
        for (const bool by_expert : {false, true}) {
          for (const Encoding encoding : {Encoding::kVerbatim, Encoding::kE4m3, Encoding::kMicroscaled})
            entries.insert(low_latency_dispatch_entry({half, way, by_expert, false, encoding}));
          for (const bool partial_sums : {false, true})
            entries.insert(
                low_latency_combine_entry({half, way, by_expert, partial_sums, Encoding::kVerbatim}));
        }
      }
    }
    for (const void* entry : entries) load_kernels({entry});
  }

  static unsigned long long capture_of(Stream stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    check(cudaStreamGetCaptureInfo(as_cuda(stream), &status, &id), "query the stream");
    return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
  }

  template <class Launch>
  void in_order(Chains& chains, Stream stream, Launch launch) {
    const DeviceScope scope(device_);
    const unsigned long long capture = capture_of(stream);
    if (capture != 0) ever_captured_.store(true, std::memory_order_relaxed);
    Chain& chain = capture == 0 ? chains.eager : chains.captured;
    chain.wait_for_last(as_cuda(stream), capture);
    launch();
    chain.extend(as_cuda(stream), capture);
    while (blocking_ && capture == 0 && !chain.idle())
      std::this_thread::sleep_for(std::chrono::microseconds(20));
  }

  template <class Argument>
  void start_in_order(const void* entry, const Argument& argument, int blocks, int shared_bytes,
                      Stream stream) {
    in_order(collectives_, stream,
             [&] { start(entry, argument, blocks, kBlockThreads, shared_bytes, stream, starts_early_); });
  }

  [[nodiscard]] const void* entry_for(const Call& call) const {
    const protocol::Element element = call.combine.element;
    const protocol::Encoding encoding = call.dispatch.format.encoding;
    if (protocol::is_barrier(call.header.fingerprint.operation))
      return net_context_ ? net_barrier_entry() : barrier_entry();
    switch (call.header.fingerprint.operation) {
      case protocol::kAllGather:
        return gather_entry();
      case protocol::kPlan:
        if (protocol::plans_and_sends(call)) return net_dispatch_entry(encoding);
        return net_context_ ? net_plan_entry() : plan_entry();
      case protocol::kCombine:
        return net_context_ ? net_combine_entry(element) : combine_entry(element);
      default:
        return net_context_ ? net_dispatch_entry(encoding) : dispatch_entry(encoding);
    }
  }

  static int reserved_bytes(const Call& call) {
    return protocol::Scratch::of(call.ranks, call.tables.routes).work;
  }

  /// Fewer warps run where shared memory is too small to give each its columns and a useful buffer.
  [[nodiscard]] int threads_for(const Call& call) const {
    const int per_warp =
        protocol::token_scratch_bytes(call.header.fingerprint.top_k) + protocol::kLeastBufferBytes;
    return std::min(kBlockThreads, (scratch_bytes_ - reserved_bytes(call)) / per_warp * 32);
  }

  /// An `early` kernel is set up while the one before it ends, and waits for that itself.
  template <class Argument>
  void start(const void* entry, Argument argument, int blocks, int threads, int shared_bytes, Stream stream,
             bool early) {
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{dim3(blocks),    dim3(threads), static_cast<std::size_t>(shared_bytes),
                                    as_cuda(stream), &overlap,      early ? 1U : 0U};
    // Only the kernels that span nodes read the second.
    std::array<void*, 2> arguments{&argument, net_context_ ? &*net_context_ : nullptr};
    check(cudaLaunchKernelExC(&config, entry, arguments.data()), "launch a kernel");
  }

  int device_;
  DeviceInfo info_{};
  int scratch_bytes_ = 0;
  bool starts_early_ = false;
  std::atomic<bool> has_low_latency_ = false;
  std::atomic<bool> ever_captured_ = false;
  bool blocking_ = false;
  RemoteWrites remote_writes_;
  std::optional<protocol::net::NetContext> net_context_;
  std::vector<int> readers_;
  bool on_fabric_ = false;
  std::optional<ThreadRankGuard> guard_;
  Chains collectives_;
  std::array<Chains, protocol::kQueues> queues_;
};

}  // namespace
}  // namespace cuda

bool has_cuda_backend() { return true; }

std::unique_ptr<Backend> make_cuda_backend(int device) {
  const cuda::DeviceScope scope(device);
  return std::make_unique<cuda::CudaBackend>(device);
}

}  // namespace tokenferry
