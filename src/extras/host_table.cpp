#include "extras/host_table.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <atomic>
#include <map>
#include <mutex>

#include "base/checks.hpp"

namespace tokenferry {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::int64_t, std::weak_ptr<HostTable>> tables;
};

Registry& registry() {
  static Registry instance;
  return instance;
}

std::int64_t in_pages(std::int64_t bytes) {
  return protocol::round_up<std::int64_t>(std::max<std::int64_t>(bytes, 1), ::sysconf(_SC_PAGESIZE));
}

}  // namespace

HostTable::HostTable(const Backend& backend, Descriptor memory, std::int64_t number, std::int64_t size)
    : descriptor(std::move(memory)), serial(number), bytes(size) {
  const std::int64_t length = in_pages(bytes);
  void* address = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor.get(), 0);
  if (address == MAP_FAILED) throw_errno(text("map a table of ", bytes, " bytes").c_str());
  mapped_.reset(address, [length](void* dropped) { ::munmap(dropped, length); });
  exposed_ = backend.expose(mapped_, length);
}

std::shared_ptr<HostTable> HostTable::create(const Backend& backend, std::int64_t bytes) {
  static std::atomic<std::int64_t> last_serial = 0;
  const std::int64_t host_bytes = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  if (bytes > host_bytes) {
    throw Error(ErrorCode::kOutOfMemory,
                text("could not allocate a table of ", bytes, " bytes: the host has ", host_bytes));
  }
  Descriptor memory(::memfd_create("tokenferry", MFD_CLOEXEC));
  // Taking the pages now turns a shortage into an error, and puts them near their owner.
  if (!memory || ::fallocate(memory.get(), 0, 0, in_pages(bytes)) != 0)
    throw_errno(text("allocate a table of ", bytes, " bytes").c_str());
  auto table = std::make_shared<HostTable>(backend, std::move(memory), ++last_serial, bytes);
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().tables, [](const auto& entry) { return entry.second.expired(); });
  registry().tables.emplace(table->serial, table);
  return table;
}

std::shared_ptr<HostTable> HostTable::find(std::int64_t serial) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().tables.find(serial);
  return found == registry().tables.end() ? nullptr : found->second.lock();
}

}  // namespace tokenferry
