#include "backend/cpu/machine.hpp"

#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>

namespace tokenferry::cpu {

thread_local Patience Machine::patience_;

// The bell and `sleepers` are sequentially consistent: either the ringer sees the sleeper, or the futex sees
// the new bell.
void Machine::ring(protocol::Control* peer) {
  std::atomic_ref(peer->doorbell).fetch_add(1);
  if (std::atomic_ref(peer->sleepers).load() != 0) ::syscall(SYS_futex, &peer->doorbell, FUTEX_WAKE, INT_MAX);
}

void Machine::pause(protocol::Control* own, std::uint32_t bell, std::uint64_t waited_ns) {
  if (waited_ns < patience_.spin_ns) return;
  // Deaths, deadlines and interrupts ring no bell.
  constexpr timespec kNap{0, 10'000'000};
  std::atomic_ref(own->sleepers).store(1);
  ::syscall(SYS_futex, &own->doorbell, FUTEX_WAIT, bell, &kNap);
  std::atomic_ref(own->sleepers).store(0);
}

void Machine::wake(int descriptor) { ::eventfd_write(descriptor, 1); }

bool Machine::interrupted(const protocol::HostLink* /*host*/) {
  return patience_.interrupted != nullptr && (*patience_.interrupted)();
}

std::uint64_t Machine::now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace tokenferry::cpu
