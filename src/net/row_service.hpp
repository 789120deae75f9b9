// Fetches rows from the tables of other nodes, and serves this rank's table to them, on the proxy's thread.
//
// Indices go to each owner in batches, a few at a time, and each batch comes back as one message of rows. A
// reply is copied to the inbox only if its fetch is still the latest, so a late one never shows in a result.
#pragma once

#include <vector>

#include "net/service.hpp"

namespace tokenferry::net {

class RowService final : public Service {
 public:
  enum Signal : std::uint8_t { kAsk, kRows };

  /// See protocol::FetchCall.
  struct Setup {
    int rank;
    std::vector<std::uint32_t> keys;  // Of every rank's service; 0 for one that is masked.
    std::vector<bool> remote;
    std::int64_t entries;
    std::int64_t row_bytes;
    std::int64_t most_items;
    std::shared_ptr<const std::byte> table;
    std::shared_ptr<void> host_memory;  // Holds the next three.
    const std::int64_t* asked;
    std::byte* inbox;
    protocol::net::Flag* flags;
  };

  explicit RowService(Setup setup);

  void posted(const Put& put, const Send& send) override;
  std::optional<Place> place_for(const Put& put) override;
  bool landed(const Put& put, const Place& place, const Send& send) override;
  void link_cut(int peer) override;
  [[nodiscard]] bool serves_peers() const override { return true; }

 private:
  /// What the latest fetch needs from one rank.
  struct Owner {
    std::vector<std::int64_t> items;
    std::vector<std::int64_t> rows;
    std::int64_t asked = 0;
    std::int64_t received = 0;
    bool lost = false;
  };

  void advance(int peer, const Send& send);
  bool serve(const Put& put, const Place& place, const Send& send) const;
  bool take_rows(const Put& put, const Place& place, const Send& send);
  [[nodiscard]] std::int64_t batch_from(const Owner& owner, std::int64_t first) const;
  [[nodiscard]] Put message(int peer, Signal signal, protocol::net::Flag flag, std::int64_t bytes) const;

  Setup setup_;
  std::int64_t batch_rows_;
  std::vector<Owner> owners_;
  std::uint64_t fetch_ = 0;
};

}  // namespace tokenferry::net
