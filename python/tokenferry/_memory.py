"""PyTorch tensors in the arena, the memory of a rank that its peers can reach."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from . import _native
from ._errors import InvalidArgument, OutOfMemory

# Shape, strides and dtype of a tensor to make.
Spec = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
PoolId = tuple[int, int]


# `as_strided` from the tensor's own offset on, as compiled code does it: with no checks and no autograd.
reinterpret: Callable[[torch.Tensor, tuple[int, ...], tuple[int, ...], int], torch.Tensor] = getattr(  # noqa: B009
    torch._C._dynamo.guards, "_reinterpret_tensor"
)


class OrdinaryMemory:
    """PyTorch's own allocator, through the entry that compiled code uses: a third of a factory's time."""

    def __init__(self, device: torch.device) -> None:
        self._index = device.index if device.type == "cuda" else None
        self._empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")

    def tensors(self, specs: Sequence[Spec]) -> list[torch.Tensor]:
        if self._index is None or self._index == torch._C._cuda_getDevice():
            return list(itertools.starmap(self._empty, specs))
        with torch.cuda.device(self._index):
            return self.tensors(specs)


class CpuArena:
    """Each tensor owns a block of shared memory and gives it back when it is dropped."""

    def __init__(self, native: Any) -> None:
        self._native = native
        self._ordinary = OrdinaryMemory(torch.device("cpu"))

    def tensors(self, specs: Sequence[Spec]) -> list[torch.Tensor]:
        return [self._tensor(spec) for spec in specs]

    def _tensor(self, spec: Spec) -> torch.Tensor:
        shape, strides, dtype = spec
        if 0 in shape:
            return self._ordinary.tensors([spec])[0]
        elements = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        try:
            block = self._native.allocate(elements * dtype.itemsize)
        except OutOfMemory:
            return self._ordinary.tensors([spec])[0]
        # In place rather than a view: autograd forbids in-place changes to views made inside a Function.
        return torch.frombuffer(block, dtype=dtype).as_strided_(shape, strides)

    def pool(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def retire(self) -> None:
        """Nothing is cached here: the engine itself keeps doubtful blocks out of use."""


@functools.cache
def _arena_allocator() -> Any:
    return torch._C._cuda_customAllocator(*_native.memory.pool_functions())


class _Pools:
    """Owns every MemPool: PyTorch aborts if one is destroyed while any thread allocates to a pool."""

    lock = threading.RLock()
    users = 0
    alive: dict[PoolId, torch.cuda.MemPool] = {}  # noqa: RUF012
    retired: list[PoolId] = []  # noqa: RUF012

    @classmethod
    def create(cls) -> PoolId:
        pool = torch.cuda.MemPool(_arena_allocator())
        cls.alive[pool.id] = pool
        return pool.id

    @classmethod
    def destroy_retired(cls) -> None:
        with cls.lock:
            if cls.users == 0 and not torch.cuda.is_current_stream_capturing():
                while cls.retired:
                    del cls.alive[cls.retired.pop()]


class CudaArena:
    """Tensors come from PyTorch's caching allocator, so `record_stream` and resizing work on them."""

    def __init__(self, native: Any, device: torch.device) -> None:
        self._native = native
        self._index = device.index
        self._ordinary = OrdinaryMemory(device)
        self._local = threading.local()
        _Pools.destroy_retired()
        # Replays write to memory that was freed during capture, so eager calls need a pool apart.
        self._pools = [_Pools.create(), _Pools.create()]

    def tensors(self, specs: Sequence[Spec]) -> list[torch.Tensor]:
        entered = self._enter()
        try:
            return self._ordinary.tensors(specs)
        except torch.OutOfMemoryError:
            pass
        finally:
            self._leave(entered)
        # Outside a pool, PyTorch frees its cache and tries again.
        return self._ordinary.tensors(specs)

    @contextlib.contextmanager
    def pool(self) -> Iterator[None]:
        entered = self._enter()
        try:
            yield
        finally:
            self._leave(entered)

    def _enter(self) -> tuple[Any, int] | None:
        """Route this thread's allocations to the arena, unless they already go there."""
        if getattr(self._local, "inside", False):
            return None
        pool_id = self._pools[torch._C._cuda_isCurrentStreamCapturing()]
        with _Pools.lock:
            _Pools.users += 1
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._index, pool_id)
        self._local.inside = True
        return pool_id, self._native.select_arena()

    def _leave(self, entered: tuple[Any, int] | None) -> None:
        if entered is None:
            return
        pool_id, previous_arena = entered
        _native.memory.restore_arena(previous_arena)
        self._local.inside = False
        torch._C._cuda_endAllocateToPool(self._index, pool_id)
        torch._C._cuda_releasePool(self._index, pool_id)
        with _Pools.lock:
            _Pools.users -= 1

    def retire(self) -> None:
        """Stop reusing cached blocks, after a failed call whose late sender may still write to them."""
        self.__del__()
        self._pools = [_Pools.create(), _Pools.create()]

    def __del__(self) -> None:
        _Pools.retired.extend(getattr(self, "_pools", ()))
        self._pools = []


class MemoryUse(NamedTuple):
    """Bytes of device memory that a rank holds."""

    live: int
    idle: int
    fixed: int


class Memory:
    """A rank's memory, as the engine sees it."""

    def __init__(self, native: Any, device: torch.device) -> None:
        self._native = native
        self._arena: CpuArena | CudaArena | None = (
            CudaArena(native, device) if device.type == "cuda" else CpuArena(native)
        )
        self._quarantines = 0
        self.closed = False
        self.ordinary = OrdinaryMemory(device).tensors

    def shared(self, specs: Sequence[Spec]) -> list[torch.Tensor]:
        """Return the outputs of a call that peers write to, for use on the current stream."""
        return self._open().tensors(specs)

    def empty(self, spec: Spec) -> torch.Tensor:
        return self._open().tensors([spec])[0]

    def pool(self) -> contextlib.AbstractContextManager[None]:
        return self._open().pool()

    def after_failure(self) -> None:
        if self._arena is not None and self._native.quarantines != self._quarantines:
            self._quarantines = self._native.quarantines
            self._arena.retire()

    def use(self) -> MemoryUse:
        raise NotImplementedError

    def trim(self) -> int:
        raise NotImplementedError

    def sleep(self) -> None:
        raise NotImplementedError

    def wake(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self.closed = True
        self._arena = None
        if _Pools.retired:
            _Pools.destroy_retired()

    def _open(self) -> CpuArena | CudaArena:
        if self._arena is None:
            raise InvalidArgument("the group is closed")
        return self._arena
