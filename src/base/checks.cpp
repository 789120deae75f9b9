#include "base/checks.hpp"

#include <algorithm>
#include <span>
#include <system_error>
#include <utility>

#include "tokenferry/unstable.hpp"

namespace tokenferry {
namespace {

thread_local const unstable::Names* current_names = nullptr;

std::string sizes_name(std::span<const std::int64_t> sizes) {
  std::string name;
  for (const std::int64_t size : sizes) {
    if (!name.empty()) name += ", ";
    name += size == Checker::kAny ? "any" : std::to_string(size);
  }
  return text("[", name, "]");
}

}  // namespace

const char* callers_name(const char* name) {
  if (current_names == nullptr) return name;
  const auto found = current_names->instead_of.find(name);
  return found == current_names->instead_of.end() ? name : found->second.c_str();
}

std::string callers_name(DType dtype) {
  return current_names == nullptr ? dtype.name() : current_names->dtype_prefix + dtype.name();
}

std::string device_name(int device) { return device == kCpu ? "cpu" : text("cuda:", device); }

std::string shape_name(const Tensor& tensor) {
  return sizes_name(std::span(tensor.shape).first(tensor.dims));
}

void throw_errno(const char* action, int number) {
  throw Error(number == ENOMEM ? ErrorCode::kOutOfMemory : ErrorCode::kSystem,
              text("could not ", action, ": ", std::system_category().message(number)));
}

void Checker::device(const char* name, const Tensor& tensor) const {
  require(static_cast<bool>(tensor), name, " is missing");
  if (tensor.device != device_) {
    fail(name, " is on device ", device_name(tensor.device), "; expected ", device_name(device_));
  }
  for (int dim = 0; dim < tensor.dims; ++dim) {
    require(tensor.shape.at(dim) >= 0 && tensor.strides.at(dim) >= 0, name, " has a negative size or stride");
  }
  require(tensor.data != nullptr || tensor.span_bytes() == 0, name, " has no data");
}

void Checker::dtype(const char* name, const Tensor& tensor, std::initializer_list<DType> allowed) const {
  if (std::ranges::find(allowed, tensor.dtype) != allowed.end()) return;
  std::string names;
  for (const DType dtype : allowed) names += (names.empty() ? "" : " or ") + callers_name(dtype);
  fail(name, " has dtype ", tensor.dtype, "; expected ", names);
}

void Checker::shape(const char* name, const Tensor& tensor,
                    std::initializer_list<std::int64_t> expected) const {
  const auto fits = [](std::int64_t size, std::int64_t wanted) { return wanted == kAny || size == wanted; };
  if (!std::ranges::equal(std::span(tensor.shape).first(tensor.dims), expected, fits)) {
    fail(name, " has shape ", shape_name(tensor), "; expected ", sizes_name(expected));
  }
}

void Checker::dense(const char* name, const Tensor& tensor) const {
  require(tensor.is_dense(), name, " must be contiguous");
}

namespace unstable {

NameScope::NameScope(const Names* names) : outer_(std::exchange(current_names, names)) {}
NameScope::~NameScope() { current_names = outer_; }

void refuse(const char* operation, const char* name, const std::string& reason) {
  Checker(operation, kCpu).fail(name, " ", reason);
}

}  // namespace unstable
}  // namespace tokenferry
