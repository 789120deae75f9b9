// Messages between the neighbours of a ring of ranks. kernels/extras/pipeline.hpp has the protocol.
#pragma once

#include "runtime/engine.hpp"

namespace tokenferry::pipeline {

/// Collective, and the host waits. Messages that have not been received are dropped. Four times the product
/// of the two sizes may not exceed `budget`.
void configure(Engine& engine, std::int64_t message_bytes, std::int64_t depth, std::int64_t budget,
               Stream stream);

/// Waits, in stream order, only while `depth` earlier messages have not been received. `sms` is the budget
/// where the copy engines are not used, or 0 for the group's.
void send(Engine& engine, const Tensor& tensor, std::int64_t peer, std::int64_t sms, Stream stream);
void receive(Engine& engine, const Tensor& tensor, std::int64_t peer, std::int64_t sms, Stream stream);

}  // namespace tokenferry::pipeline
