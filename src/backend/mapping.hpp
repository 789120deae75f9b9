// Memory that other ranks can map.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/descriptor.hpp"

namespace tokenferry {

/// Segments are multiples of this.
inline constexpr std::int64_t kSegmentUnit = 2 << 20;

/// The addresses of one rank's memory in this process. Segments are mapped into them as the rank grows.
class Mapping {
 public:
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  virtual ~Mapping() = default;

  [[nodiscard]] virtual std::byte* base() const = 0;
  /// Maps new memory. If `shared`, returns a descriptor that another process can `import`.
  virtual Descriptor create(std::int64_t offset, std::int64_t bytes, bool shared) = 0;
  virtual void import(std::int64_t offset, std::int64_t bytes, const Descriptor& segment) = 0;
  /// The contents of this range are no longer needed.
  virtual void discard(std::int64_t /*offset*/, std::int64_t /*bytes*/) {}
  /// Ordinary memory on the same device.
  [[nodiscard]] virtual std::shared_ptr<void> allocate_private(std::int64_t bytes) const = 0;
};

}  // namespace tokenferry
