#include "backend/streams.hpp"

#include "backend/cuda/driver.hpp"

namespace tokenferry::cuda {

// CUDA puts off destroying a stream or an event until its work is done, so neither deleter waits.

std::shared_ptr<void> make_stream(int device) {
  const DeviceScope scope(device);
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "create a stream");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "create a stream");
  return {stream, cudaStreamDestroy};
}

std::shared_ptr<void> record_event(int device, Stream stream) {
  const DeviceScope scope(device);
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  std::shared_ptr<void> owner(event, cudaEventDestroy);
  check(cudaEventRecord(event, static_cast<cudaStream_t>(stream)), "record an event");
  return owner;
}

void wait_for_event(int device, void* event, Stream stream) {
  const DeviceScope scope(device);
  check(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), static_cast<cudaEvent_t>(event)),
        "wait for an event");
}

void synchronize_event(int device, void* event) {
  const DeviceScope scope(device);
  check(cudaEventSynchronize(static_cast<cudaEvent_t>(event)), "wait for an event");
}

}  // namespace tokenferry::cuda
