// Argument checks whose messages name the operation, the argument, its value and the limit.
#pragma once

#include <cerrno>
#include <cstdint>
#include <initializer_list>
#include <sstream>
#include <string>
#include <type_traits>

#include "tokenferry/error.hpp"
#include "tokenferry/tensor.hpp"

namespace tokenferry {

/// Lets a check name a dtype without making the string unless it fails.
inline std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << dtype.name(); }

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

std::string device_name(int device);
std::string shape_name(const Tensor& tensor);

/// What this thread's caller calls an operation, an argument or a dtype: see `unstable::Names`.
const char* callers_name(const char* name);
std::string callers_name(DType dtype);

/// Throws kSystem, or kOutOfMemory, for an `errno` value.
[[noreturn]] void throw_errno(const char* action, int number = errno);

class Checker {
 public:
  /// Stands for any size in `shape`.
  static constexpr std::int64_t kAny = -1;

  Checker(const char* operation, int device) : operation_(operation), device_(device) {}

  /// A name must be a part of its own, so that the caller's can take its place.
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Error(ErrorCode::kInvalidArgument, text("[", callers_name(operation_), "] ", shown(parts)...));
  }

  template <class... Parts>
  void require(bool condition, const Parts&... parts) const {
    if (!condition) [[unlikely]] {
      fail(parts...);
    }
  }

  void range(const char* name, std::int64_t value, std::int64_t lowest, std::int64_t highest) const {
    require(value >= lowest && value <= highest, name, " is ", value, "; it must be between ", lowest,
            " and ", highest);
  }

  /// The tensor is given and lies on the checker's device.
  void device(const char* name, const Tensor& tensor) const;
  void dtype(const char* name, const Tensor& tensor, std::initializer_list<DType> allowed) const;
  void shape(const char* name, const Tensor& tensor, std::initializer_list<std::int64_t> expected) const;
  void dense(const char* name, const Tensor& tensor) const;

  /// `device`, `dtype` and `shape` together. An empty `allowed` admits every dtype.
  void tensor(const char* name, const Tensor& tensor, std::initializer_list<DType> allowed,
              std::initializer_list<std::int64_t> expected) const {
    device(name, tensor);
    if (allowed.size() != 0) dtype(name, tensor, allowed);
    shape(name, tensor, expected);
  }

 private:
  template <class Part>
  static decltype(auto) shown(const Part& part) {
    if constexpr (std::is_convertible_v<const Part&, const char*> || std::is_same_v<Part, DType>) {
      return callers_name(part);
    } else {
      return part;
    }
  }

  const char* operation_;
  int device_;
};

}  // namespace tokenferry
