// The kernels, as addresses for cudaLaunchKernel. They take their arguments by value.
#pragma once

#include "comm/call.hpp"

namespace tokenferry::cuda {

inline constexpr int kBlockThreads = 512;

/// These take a protocol::Call.
const void* barrier_entry();
const void* gather_entry();
const void* plan_entry();
const void* dispatch_entry(protocol::Encoding encoding);
const void* combine_entry(protocol::Element element);
const void* low_latency_dispatch_entry(const protocol::LowLatencyKind& kind);
const void* low_latency_combine_entry(const protocol::LowLatencyKind& kind);
const void* arrange_scales_entry();
const void* await_signals_entry();
const void* signalled_combine_entry();

/// These take a protocol::Call and a protocol::net::NetContext.
const void* net_barrier_entry();
const void* net_plan_entry();
const void* net_dispatch_entry(protocol::Encoding encoding);
const void* net_combine_entry(protocol::Element element);

/// These take a protocol::PipeCall and a protocol::FetchCall.
const void* pipeline_entry();
const void* fetch_entry();

/// These take the calls of comm/replica_calls.hpp and, across nodes, a protocol::net::NetContext.
const void* balance_entry(bool across_nodes);
const void* move_entry(bool across_nodes);
const void* place_entry();

/// These take a protocol::RaisedFailure and a protocol::DroppedChoices.
const void* raised_failure_entry();
const void* disowned_call_entry();
const void* dropped_choices_entry();

/// Takes a protocol::RoutingCounts, and needs a shared int32 per counter.
const void* routing_counts_entry();

}  // namespace tokenferry::cuda
