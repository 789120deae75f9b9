// Reads a call's Python arguments, with errors that name the argument.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>

#include "base/checks.hpp"
#include "tensors.hpp"

namespace tokenferry::bindings {

class Reader {
 public:
  explicit Reader(const char* operation) : operation_(operation), check_(operation, kCpu) {}

  [[nodiscard]] const Checker& check() const { return check_; }

  [[nodiscard]] Tensor tensor(const char* name, nanobind::handle value) const {
    return view(operation_, name, value);
  }

  [[nodiscard]] static bool flag(nanobind::handle value) { return static_cast<bool>(nanobind::bool_(value)); }

  [[nodiscard]] std::int64_t integer(const char* name, nanobind::handle value) const {
    const auto index = nanobind::steal(PyNumber_Index(value.ptr()));
    std::int64_t result = 0;
    if (index.is_valid() && nanobind::try_cast(index, result)) return result;
    PyErr_Clear();
    check_.fail(name, " is ", shown(value), "; expected a 64-bit integer");
  }

  [[nodiscard]] std::optional<std::int64_t> optional_integer(const char* name, nanobind::handle value) const {
    if (value.is_none()) return {};
    return integer(name, value);
  }

  [[nodiscard]] double number(const char* name, nanobind::handle value) const {
    double result = 0;
    if (!nanobind::try_cast(value, result)) check_.fail(name, " is ", shown(value), "; expected a number");
    return result;
  }

  /// Returns the position of a string among `choices`.
  [[nodiscard]] int choice(const char* name, nanobind::handle value,
                           std::initializer_list<const char*> choices) const {
    int position = 0;
    for (const char* candidate : choices) {
      if (nanobind::isinstance<nanobind::str>(value) &&
          PyUnicode_CompareWithASCIIString(value.ptr(), candidate) == 0) {
        return position;
      }
      ++position;
    }
    std::string names;
    for (const char* candidate : choices) names += text(names.empty() ? "'" : " or '", candidate, "'");
    check_.fail(name, " is ", shown(value), "; expected ", names);
  }

 private:
  static std::string shown(nanobind::handle value) { return nanobind::repr(value).c_str(); }

  const char* operation_;
  Checker check_;
};

}  // namespace tokenferry::bindings
