// Messages between the neighbours of a ring of ranks, as pipeline stages send them.
#pragma once

#include <cstdint>
#include <limits>

#include "tokenferry/group.hpp"

namespace tokenferry::pipeline {

struct Options {
  /// The largest message. This and `depth` are the same on all ranks.
  std::int64_t message_bytes = 0;
  /// Messages that a rank may send to a neighbour before that one receives any.
  std::int64_t depth = 1;
  /// Refuses options that could take more memory than this: 4 x `message_bytes` x `depth`.
  std::int64_t budget = std::numeric_limits<std::int64_t>::max();
};

/// Collective, and the host waits. Earlier messages that have not been received are dropped.
void configure(Group& group, const Options& options, Stream stream = nullptr);

/// Sends the bytes of a dense tensor to rank - 1 or rank + 1. It waits, in stream order, only while `depth`
/// earlier messages have not been received. With `sms` = 0 the copy engines move large messages, and the
/// group's SM budget moves the others.
void send(Group& group, const Tensor& tensor, std::int64_t destination, Stream stream = nullptr,
          std::int64_t sms = 0);

/// Fills `tensor` with that neighbour's oldest message, which must have as many bytes.
void receive(Group& group, const Tensor& tensor, std::int64_t source, Stream stream = nullptr,
             std::int64_t sms = 0);

}  // namespace tokenferry::pipeline
