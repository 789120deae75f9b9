// CUDA's streams and events, which need no group.
#pragma once

#include <memory>

#include "tokenferry/tensor.hpp"

namespace tokenferry::cuda {

/// The stream has the highest priority, and no implicit order with the default stream.
std::shared_ptr<void> make_stream(int device);
std::shared_ptr<void> record_event(int device, Stream stream);
void wait_for_event(int device, void* event, Stream stream);
void synchronize_event(int device, void* event);

}  // namespace tokenferry::cuda
