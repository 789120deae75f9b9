#include "base/system_file.hpp"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <functional>
#include <string>

#include "base/forks.hpp"
#include "base/nodes.hpp"
#include "net/cards.hpp"
#include "ranks.hpp"

namespace tokenferry::testing {
namespace {

std::string error_without_descriptors(const std::function<void()>& read) {
  // UBSan needs a pipe the first time that it checks a type, so it must meet the streams and the error first.
  read();
  error_of([] { require_descriptor("a file", EMFILE); }, ErrorCode::kSystem);

  rlimit limits{};
  ::getrlimit(RLIMIT_NOFILE, &limits);
  const rlimit none{0, limits.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &none);
  std::string message = error_of(read, ErrorCode::kSystem);
  ::setrlimit(RLIMIT_NOFILE, &limits);
  return message;
}

TEST(SystemFileTest, AMissingFileIsNoError) { EXPECT_FALSE(open_system_file("/proc/self/no such file")); }

TEST(SystemFileTest, AWantOfDescriptorsIsNotTakenForAMissingFile) {
  EXPECT_EQ(error_without_descriptors(machine_id),
            "could not read /proc/sys/kernel/random/boot_id: Too many open files");
  EXPECT_EQ(error_without_descriptors(tcp_sockets), "could not read /proc/self/fd: Too many open files");
  EXPECT_EQ(error_without_descriptors([] { net::Card::from_sysfs("mlx5_0:1"); }),
            "could not read /sys/class/infiniband/mlx5_0/ports/1/link_layer: Too many open files");
}

}  // namespace
}  // namespace tokenferry::testing
