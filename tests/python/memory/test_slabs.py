"""The slab policy over a real arena on the CPU, with a model in the place of PyTorch's CUDA pools."""

import collections
import contextlib
import ctypes
import random
import weakref

import pytest
import torch

from tokenferry import ThreadRank
from tokenferry._engine import Engine
from tokenferry._memory import caching
from tokenferry._memory.native import hooks
from tokenferry._memory.slabs import Slabs

MIB = 1 << 20
TOKEN_BYTES = 8 * 7168 * 2
POINTER, SIZE = ctypes.c_void_p, ctypes.c_size_t
allocate_segment = ctypes.CFUNCTYPE(POINTER, SIZE, ctypes.c_int, POINTER)(hooks.segment_functions[0])
free_segment = ctypes.CFUNCTYPE(None, POINTER, SIZE, ctypes.c_int, POINTER)(hooks.segment_functions[1])


class Block:
    """A tensor and its storage. No page of it is ever touched."""

    def __init__(self, address, nbytes):
        self.address, self.nbytes = address, nbytes

    def untyped_storage(self):
        return self

    def data_ptr(self):
        return self.address


class ModelPool:
    """One segment, in which a block takes the smallest gap that fits."""

    made = 0

    def __init__(self, device, address=0, nbytes=0):
        ModelPool.made += 1
        self.address, self.nbytes, self.blocks = address, nbytes, weakref.WeakSet()

    def prime(self, source, nbytes):
        previous = hooks.select(source)
        self.address, self.nbytes = allocate_segment(nbytes, -1, None), nbytes
        hooks.select(previous)
        return self.address

    def tensors(self, source, specs):
        nbytes = hooks.storage_bytes(specs[0])
        edges = [edge for block in self.blocks for edge in (block.address, block.address + block.nbytes)]
        edges = sorted([self.address, *edges, self.address + self.nbytes])
        gaps = [(end - begin, begin) for begin, end in zip(edges[::2], edges[1::2], strict=True)]
        fitting = [gap for gap in gaps if gap[0] >= nbytes]
        if not fitting:
            return None
        block = Block(min(fitting)[1], nbytes)
        self.blocks.add(block)
        return [block]

    def has_free(self, nbytes, stream):
        return not self.blocks

    def release(self):
        previous = hooks.set_recycling(True)
        free_segment(self.address, self.nbytes, -1, None)
        hooks.set_recycling(previous)


@pytest.fixture
def engine():
    with contextlib.closing(Engine(ThreadRank.create(1)[0], device="cpu", arena_bytes=32 << 30)) as engine:
        yield engine


@pytest.fixture
def slabs(engine, monkeypatch):
    monkeypatch.setattr(ModelPool, "made", 0)
    monkeypatch.setattr(caching, "Pool", ModelPool)
    monkeypatch.setattr(caching, "drop", lambda pools: [pool.release() for pool in pools])
    monkeypatch.setattr(caching, "poll_events", lambda stream: None)
    monkeypatch.setattr(caching, "splits_large_segments", lambda: True)
    with contextlib.closing(Slabs(hooks.Arena(engine.native), 0)) as slabs:
        yield slabs


def run(allocate, lengths, layers, kept):
    """Return the highest end of a block. Live blocks must never overlap."""
    draw, live, top = random.Random(0), collections.deque(), 0
    for step in range(300):
        drawn = 64 + step * 4032 // 299 if lengths == "rising" else draw.randint(1024, 4096)
        for _ in range(layers):
            new = allocate(TOKEN_BYTES * (draw.randint(1024, 4096) if lengths == "layer" else drawn))
            assert all(
                old.address + old.nbytes <= new.address or new.address + new.nbytes <= old.address
                for old in live
            )
            top = max(top, new.address + new.nbytes)
            live.append(new)
            del new
        while len(live) > kept:
            live.popleft()
    return top


@pytest.mark.parametrize(
    "workload", [("rising", 1, 0), ("rising", 1, 1), ("layer", 16, 0), ("step", 16, 0), ("layer", 1, 16)]
)
def test_the_peak_stays_near_that_of_one_endless_segment(engine, slabs, workload):
    endless = ModelPool(0, 0, 1 << 50)
    least = run(lambda nbytes: endless.tensors(0, [((nbytes,), (1,), torch.uint8)])[0], *workload)
    run(lambda nbytes: slabs.tensor(((nbytes,), (1,), torch.uint8), nbytes, 0), *workload)
    live, idle, fixed = engine.memory.use()
    assert live == 0 and idle + fixed <= 1.15 * least + 512 * MIB
    assert ModelPool.made < 100 or workload[2] > 1  # Never idle, its slabs cannot all merge.
    assert engine.memory.trim() == idle


def test_a_steady_loop_makes_no_further_slabs(slabs):
    made = []
    for _ in range(5):
        [slabs.tensor(((size * MIB,), (1,), torch.uint8), size * MIB, 0) for size in (448, 7, 231) * 4]
        made.append(ModelPool.made)
    assert made[0] == made[-1]


def test_slabs_that_cannot_be_dropped_go_on_serving(slabs, monkeypatch):
    monkeypatch.setattr(caching, "drops_need_care", lambda: True)
    monkeypatch.setattr(caching, "drop_could_deadlock", lambda: True)
    sizes = [size * MIB for size in (64, 256, 512, 1024)]
    with monkeypatch.context() as patch:
        patch.setattr(caching, "drop", lambda pools: pytest.fail("a slab was dropped"))
        first = [slabs.tensor(((size,), (1,), torch.uint8), size, 0).address for size in sizes]
        again = [slabs.tensor(((size,), (1,), torch.uint8), size, 0).address for size in sizes]
    assert first == again and ModelPool.made == len(sizes)
