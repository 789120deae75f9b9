#pragma once

#include <cstdint>

#include "tokenferry/group.hpp"

namespace tokenferry {

/// The limit of every size in bytes.
inline constexpr std::int64_t kMostBytes = std::int64_t{1} << 44;

/// The options of a group that all its ranks must share, with their defaults.
struct Settings {
  std::int64_t staging_bytes = 192 << 20;
  std::int64_t mailbox_bytes = 16 << 20;
  /// A dispatch whose tokens take at most this goes through the mailbox, which saves a round trip.
  std::int64_t eager_bytes = 256 << 10;
  /// Up to this, the by-expert layout moves every choice: a second stage would cost more than it saves.
  std::int64_t small_batch_bytes = 2 << 20;
  /// Token bytes per rank in one round.
  std::int64_t round_bytes = 8 << 20;
  /// A combine whose input is outside the arena and takes at most this copies it to the bounce buffer.
  std::int64_t bounce_bytes = 32 << 20;

  /// The most ranks of a node.
  std::int64_t ranks_per_node = kMaxRanks;

  static Settings of(const GroupOptions& options);

  /// Throws kMismatch unless `other` is the same.
  void require_same(const Settings& other, int rank, int other_rank) const;
};

void check_timeout(double seconds);

}  // namespace tokenferry
