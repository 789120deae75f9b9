#include "base/forks.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <mutex>
#include <string>

#include "base/descriptor.hpp"
#include "base/system_file.hpp"

namespace tokenferry {
namespace {

/// The number of a closed socket may have gone to another file, which its inode shows.
ino_t inode_of(int descriptor) {
  struct stat status{};
  return ::fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

struct Registry {
  std::mutex mutex;
  std::map<int, ino_t> sockets;
};

// Never destroyed: a process may fork while it exits.
Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

/// The numbers stay taken, since their owners in the child will still close them.
void replace_sockets() {
  const Descriptor nothing(::open("/dev/null", O_RDWR | O_CLOEXEC));
  for (const auto& [descriptor, inode] : registry().sockets) {
    if (inode_of(descriptor) == inode) ::dup3(nothing.get(), descriptor, O_CLOEXEC);
  }
  registry().mutex.unlock();
}

}  // namespace

void close_in_children(int socket) {
  [[maybe_unused]] static const int kInstalled =
      ::pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); }, replace_sockets);
  const std::scoped_lock lock(registry().mutex);
  const ino_t inode = inode_of(socket);
  if (inode == 0) return;
  registry().sockets[socket] = inode;
  ::fcntl(socket, F_SETFD, FD_CLOEXEC);  // Spawning a program runs no handlers.
}

std::map<int, ino_t> tcp_sockets() {
  std::map<int, ino_t> sockets;
  const std::filesystem::path folder = "/proc/self/fd";
  std::error_code unreadable;
  const std::filesystem::directory_iterator entries(folder, unreadable);
  require_descriptor(folder, unreadable.value());
  for (const auto& entry : entries) {
    const int descriptor = std::stoi(entry.path().filename().string());
    int protocol = 0;
    socklen_t length = sizeof(protocol);
    if (::getsockopt(descriptor, SOL_SOCKET, SO_PROTOCOL, &protocol, &length) == 0 && protocol == IPPROTO_TCP)
      sockets[descriptor] = inode_of(descriptor);
  }
  return sockets;
}

}  // namespace tokenferry
