"""Tensors of more than a MiB in the arena.

PyTorch keeps a pool's segments for as long as the pool lives, and merges nothing across them. So each segment
is a *slab*, with a pool of its own, and PyTorch splits and merges inside it. When no slab has room, the idle
ones are dropped, and their addresses merge into the next.

A slab is only addresses. Each tensor holds a lease, which keeps memory under it. So the arena knows what is
idle without asking Python.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from . import caching
from .native import Arena, Spec, hooks

Tensor = torch.Tensor

# PyTorch may refuse a slab that seems to have room, and a refusal is slow.
_MOST_REFUSALS = 3
# Growth can leave many slabs, each with a useless rest. If those add up to this, each tensor gets a slab of
# its own for some turns, which is dropped as soon as it is idle. The arena then merges all that is free.
_SCATTERED_BYTES = 128 << 20
_MERGING_TURNS = 32  # Per slab.


@dataclass(slots=True)
class _Slab:
    pool: caching.Pool
    address: int
    nbytes: int
    stream: int
    pinned: bool = False  # It may hold a tensor that has no lease.


class Slabs:
    """Not thread-safe. The device must be current."""

    def __init__(self, arena: Arena, device: int) -> None:
        self._arena = arena
        self._device = device
        self._leases = hooks.Leases(arena)
        self._slabs: dict[int, _Slab] = {}
        self._most_bytes = 0  # In all slabs.
        self._expected_bytes = 0
        self._merging = 0
        self._splits = caching.splits_large_segments()
        # Once `record_stream` has held a slab, the one that has rested longest is the likeliest to be free.
        self._by_age = False

    def tensor(self, spec: Spec, nbytes: int, stream: int) -> Tensor | None:
        """Return a tensor in a slab, or None if the arena has no room."""
        found = self._reuse(spec, nbytes, stream) or self._make_room(spec, nbytes, stream)
        if found is None:
            return None
        tensor = found[1]
        if self._leases.add(tensor.untyped_storage(), tensor.data_ptr(), nbytes):
            return tensor
        caching.empty_cache(self._device)  # The device may be full of what PyTorch or an arena only caches.
        return tensor if self._leases.add(tensor.untyped_storage(), tensor.data_ptr(), nbytes) else None

    def produce(self, make: Callable[[], Tensor], nbytes: int, stream: int) -> Tensor | None:
        """Run `make`, which allocates a result of `nbytes`, in a slab. None if the arena has no room."""
        spec = ((nbytes,), (1,), torch.uint8)
        slab = (self._reuse(spec, nbytes, stream) or self._make_room(spec, nbytes, stream) or (None,))[0]
        # Whatever `make` allocates needs memory before it is seen here.
        pin = 0 if slab is None else self._arena.pin(slab.address)
        if slab is None or not pin:
            return None
        addresses = set()
        entered = slab.pool.enter(self._arena.overflowing)
        try:
            result = make()
            storage = result.untyped_storage()
            self._leases.add(storage, storage.data_ptr(), storage.nbytes())
            addresses.add(storage.data_ptr())
            return result
        finally:
            slab.pool.leave(entered)
            addresses.update(
                found for found in self._leases.addresses() if 0 <= found - slab.address < slab.nbytes
            )
            if slab.pinned or slab.pool.holds_only(addresses):
                self._arena.unpin(pin)
            else:
                slab.pinned = True

    def end_stale_leases(self) -> None:
        """A storage that was resized lives on, but has left its slab."""
        self._leases.addresses()

    def shrink(self, expect_more: bool) -> None:
        """Drop every idle slab."""
        self.end_stale_leases()
        self._drop_idle(None)
        peak = self._arena.take_peak_bytes()
        # Growing back slab by slab would take many pools each time.
        self._expected_bytes = peak if expect_more and caching.POOLS_LEAVE_TRACES else 0
        self._most_bytes = 0

    def close(self) -> None:
        """Tensors stay valid, and their slabs are left to PyTorch."""
        self.shrink(expect_more=False)
        self._leases.forget()
        while self._slabs:
            self._slabs.popitem()[1].pool.release()

    def _reuse(self, spec: Spec, nbytes: int, stream: int) -> tuple[_Slab, Tensor] | None:
        if self._merging:
            self._drop_idle(stream)
            self._merging = self._merging - 1 if len(self._slabs) > 1 else 0
        for address in self._arena.slabs_with_room(nbytes, stream, self._by_age)[:_MOST_REFUSALS]:
            slab = self._slabs.get(address)
            # PyTorch refuses while `record_stream` holds the room, or if `max_split_size_mb` forbids the cut.
            tensors = slab and slab.pool.tensors(0, (spec,))
            if slab and tensors:
                return slab, tensors[0]
            self._by_age = True
        return None

    def _make_room(self, spec: Spec, nbytes: int, stream: int) -> tuple[_Slab, Tensor] | None:
        caching.poll_events(stream)
        self.end_stale_leases()
        if found := self._reuse(spec, nbytes, stream):
            return found
        # What another stream gives up can serve this one only once that stream has caught up.
        for dropped in (stream, None):
            if not caching.drop_could_deadlock():
                self._drop_idle(dropped)
            slab = self._create(nbytes, stream)
            tensors = slab and slab.pool.tensors(0, (spec,))
            if slab and tensors:
                return slab, tensors[0]
            if slab:  # `max_split_size_mb` has been set meanwhile, and the statistics do not say so.
                self._splits = False
        return None

    def _create(self, nbytes: int, stream: int) -> _Slab | None:
        least = max(nbytes + -nbytes % caching.SEGMENT_UNIT, caching.LARGE_BYTES)
        room = self._arena.mapped_room(least, stream)
        if not room:
            return None
        others = sum(slab.nbytes for slab in self._slabs.values())
        expected = self._expected_bytes - others
        sizes = (
            (max(room, expected + -expected % caching.SEGMENT_UNIT), least)
            if self._splits and not self._merging
            else (least,)
        )
        pool = caching.Pool(self._device)
        for size in sizes:
            if address := pool.prime(self._arena.slabs, size):
                slab = self._slabs[address] = _Slab(pool, address, size, stream)
                scattered = others - self._arena.live_bytes > _SCATTERED_BYTES
                grown = others + size > self._most_bytes
                if self._splits and scattered and grown and not caching.drops_need_care():
                    self._merging = _MERGING_TURNS * len(self._slabs)
                self._most_bytes = max(self._most_bytes, others + size)
                return slab
        caching.drop([pool])
        return None

    def _drop_idle(self, stream: int | None) -> None:
        idle = filter(None, map(self._slabs.get, self._arena.idle_slabs()))
        free = [
            slab
            for slab in idle
            if stream in (None, slab.stream) and slab.pool.has_free(slab.nbytes, slab.stream)
        ]
        caching.drop([self._slabs.pop(slab.address).pool for slab in free])
