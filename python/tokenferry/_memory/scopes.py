"""The pools behind `Group.pool`, whose tensors are not seen and so hold no leases."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from . import caching
from .native import Arena


@dataclass(slots=True)
class _Cache:
    pool: caching.Pool
    first_bytes: int = 0  # Of the segment that it was made with.
    added_bytes: int = 0


class Scopes:
    """A scope borrows a pool of its stream. One that has grown is remade in one piece when it is next idle.

    Each step on the lists is atomic, so threads need no lock.
    """

    def __init__(self, arena: Arena, device: int) -> None:
        self._arena = arena
        self._device = device
        self._spare: dict[int, list[_Cache]] = {}
        self._splits = True
        self._closed = False

    @contextlib.contextmanager
    def scope(self, stream: int) -> Iterator[None]:
        spare = self._spare.setdefault(stream, [])
        cache = next(_drain(spare), None) or _Cache(caching.Pool(self._device))
        if cache.added_bytes and self._splits and cache.pool.holds_only(set()):
            cache = self._remake(cache, stream)
        before = self._arena.overflowing_bytes(stream)
        entered = cache.pool.enter(self._arena.overflowing)
        try:
            yield
        finally:
            cache.pool.leave(entered)
            cache.added_bytes += self._arena.overflowing_bytes(stream) - before
            spare.append(cache)
            if self._closed:
                self.drop_all()

    def pools(self) -> list[caching.Pool]:
        return [cache.pool for spare in list(self._spare.values()) for cache in spare]

    def drop_all(self) -> None:
        caching.drop([cache.pool for spare in list(self._spare.values()) for cache in _drain(spare)])

    def close(self) -> None:
        self._closed = True
        self.drop_all()

    def _remake(self, cache: _Cache, stream: int) -> _Cache:
        caching.drop([cache.pool])
        pool, nbytes = caching.Pool(self._device), cache.first_bytes + cache.added_bytes
        if pool.prime(self._arena.backed, nbytes):
            self._splits = pool.has_free(caching.TINY_BYTES + 1, stream)  # Not under `max_split_size_mb`.
            if self._splits:
                return _Cache(pool, nbytes)
        caching.drop([pool])
        return _Cache(caching.Pool(self._device))


def _drain(caches: list[_Cache]) -> Iterator[_Cache]:
    with contextlib.suppress(IndexError):
        while True:
            yield caches.pop()
