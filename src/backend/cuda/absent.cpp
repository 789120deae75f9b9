// Stands in for the CUDA backend in a build without nvcc.
#include "backend/backend.hpp"
#include "base/checks.hpp"

namespace tokenferry {

bool has_cuda_backend() { return false; }

std::unique_ptr<Backend> make_cuda_backend(int device) {
  Checker("Group", device)
      .fail("device is ", device_name(device),
            ", but Tokenferry was built without CUDA; build it again with nvcc on the PATH");
}

}  // namespace tokenferry
