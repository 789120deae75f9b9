// One rank's table in host memory, as the ranks of its node map it.
#pragma once

#include <memory>

#include "backend/backend.hpp"

namespace tokenferry {

class HostTable {
 public:
  /// New memory, which has no name in the file system.
  static std::shared_ptr<HostTable> create(const Backend& backend, std::int64_t bytes);
  /// The table that a rank of this process created, or null if it is gone.
  static std::shared_ptr<HostTable> find(std::int64_t serial);

  /// Maps the table of another process.
  HostTable(const Backend& backend, Descriptor memory, std::int64_t serial, std::int64_t bytes);

  [[nodiscard]] std::byte* on_host() const { return static_cast<std::byte*>(mapped_.get()); }
  [[nodiscard]] const std::byte* for_calls() const { return static_cast<std::byte*>(exposed_.get()); }

  const Descriptor descriptor;
  const std::int64_t serial;  // Unique among the tables that its owner's process created.
  const std::int64_t bytes;

 private:
  std::shared_ptr<void> mapped_;
  std::shared_ptr<void> exposed_;
};

}  // namespace tokenferry
