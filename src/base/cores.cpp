#include "base/cores.hpp"

#include <sched.h>

#include "base/system_file.hpp"

namespace tokenferry {

Cores Cores::of_this_thread() {
  Cores cores{machine_id(), {}};
  cpu_set_t set{};
  ::sched_getaffinity(0, sizeof(set), &set);
  for (std::size_t core = 0; core < cores.allowed.size(); ++core) cores.allowed[core] = CPU_ISSET(core, &set);
  double time = 0;
  double period = 0;
  if (open_system_file("/sys/fs/cgroup/cpu.max") >> time >> period) cores.quota = time / period;
  return cores;
}

bool has_cores(std::span<const Cores> ranks, int rank, int threads) {
  constexpr double kRounding = 1e-6;
  const Cores& own = ranks[rank];
  double on_own_cores = 0;
  int in_container = 0;
  for (const Cores& other : ranks) {
    if (!same_host(own.machine, other.machine) || other.allowed.none()) continue;
    const auto shared = static_cast<double>((other.allowed & own.allowed).count());
    on_own_cores += threads * shared / static_cast<double>(other.allowed.count());
    in_container += other.machine == own.machine ? threads : 0;
  }
  return own.allowed.any() && on_own_cores <= static_cast<double>(own.allowed.count()) + kRounding &&
         (own.quota == 0 || in_container <= own.quota);
}

}  // namespace tokenferry
