"""The types of bindings/memory.cpp."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from .. import _native

# Shape, strides and dtype of a tensor to make.
Spec = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class Arena(Protocol):
    """See `ArenaAccess` in tokenferry/memory.hpp."""

    slabs: int  # These three are for `select`.
    backed: int
    overflowing: int
    asleep: bool
    live_bytes: int

    def overflowing_bytes(self, stream: int) -> int: ...
    def allocate(self, nbytes: int) -> Any: ...  # a buffer, or None
    def usable(self) -> bool: ...
    def ready(self) -> bool: ...  # usable, and the device has its canary
    def trim(self) -> int: ...
    def slabs_with_room(self, nbytes: int, stream: int, by_age: bool) -> list[int]: ...
    def mapped_room(self, nbytes: int, stream: int) -> int: ...
    def idle_slabs(self) -> list[int]: ...
    def take_peak_bytes(self) -> int: ...
    def pin(self, address: int) -> int: ...
    def unpin(self, pin: int) -> None: ...
    def contains(self, address: int) -> bool: ...


class Leases(Protocol):
    def add(self, storage: torch.UntypedStorage, address: int, nbytes: int) -> bool: ...
    def addresses(self) -> list[int]: ...  # also ends the leases of storages that were resized
    def forget(self) -> None: ...  # they then last until PyTorch frees their slabs


class Hooks(Protocol):
    segment_functions: tuple[int, int]
    canary_functions: tuple[int, int]
    Leases: Callable[[Arena], Leases]
    Arena: Callable[[Any], Arena]

    def select(self, source: int) -> int: ...
    def set_recycling(self, recycling: bool) -> bool: ...
    def has_canary(self, device: int) -> bool: ...
    def set_hooks(self, current_stream: int, main_thread: int, after_canary: Callable[[], None]) -> None: ...
    def storage_bytes(self, spec: Spec) -> int: ...

    # The specs of at most `limit` bytes, and the index, spec and bytes of each other one.
    def partition(
        self, specs: Sequence[Spec], limit: int
    ) -> tuple[list[Spec], list[tuple[int, Spec, int]]]: ...


hooks: Hooks = _native.memory
