// The end of a decode kernel whose call must take the general path. That code lies behind the decode path's
// and is fetched only when it runs; a second launch would cost every call a microsecond.
#pragma once

#include "backend/cuda/machine.cuh"
#include "kernels/sync/exchange.hpp"

namespace tokenferry::cuda {

template <class Operation>
__device__ __forceinline__ void give_way(FullMachine& decoder, const protocol::Call& call) {
  decoder.retire();
  Machine::sync_block();
  Machine machine(decoder.block(), decoder.blocks());
  protocol::Exchange ex(machine, call);
  ex.take_over();
  Operation(ex).run();
}

}  // namespace tokenferry::cuda
