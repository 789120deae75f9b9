"""`cudaFree` waits for the whole device, so nothing that a thread rank does among its calls may reach it."""

import contextlib
import gc

import pytest
import torch
from engine_cases import MIB, held, host_barrier, new_engine, run_engines

pytestmark = pytest.mark.gpu
RISING_SIZES = [size * MIB for size in (64, 128, 256, 512)]


def outgrow_slabs(engine, other):
    for size in RISING_SIZES:
        assert engine.in_arena(engine.empty((size,), torch.uint8))


def outgrow_scopes(engine, other):
    for size in RISING_SIZES:
        with engine.pool():
            assert engine.in_arena(torch.empty(size, dtype=torch.uint8, device="cuda"))


def close_other_group(engine, other):
    other.empty((64 * MIB,), torch.uint8)
    other.close()


def segment_of_deleted_graph():
    """Return the address of a segment that PyTorch frees with the next released pool."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    address = torch.ones(32 * MIB, dtype=torch.uint8, device="cuda").data_ptr()
    graph.capture_end()
    return address


def is_cached(address):
    segments = torch.cuda.memory_snapshot()
    return any(0 <= address - segment["address"] < segment["total_size"] for segment in segments)


@pytest.fixture
def on_first_of_two_threads(threads):
    def run_rank(engine, work):
        with contextlib.closing(new_engine(engine.process_group, engine.device)) as other:
            host_barrier(engine.process_group)
            if engine.rank == 0:
                work(engine, other)
            host_barrier(engine.process_group)

    gc.collect()
    torch.cuda.empty_cache()
    return lambda work: run_engines(threads, 2, lambda engine: run_rank(engine, work))


@pytest.mark.parametrize("action", [outgrow_slabs, outgrow_scopes, close_other_group])
def test_a_deleted_graph_is_not_freed_on_the_way_and_trim_still_returns_all(on_first_of_two_threads, action):
    def work(engine, other):
        address = segment_of_deleted_graph()
        action(engine, other)
        assert is_cached(address)
        engine.memory.trim()
        assert held(engine.memory) == 0

    on_first_of_two_threads(work)


def test_without_graphs_outgrown_slabs_merge(on_first_of_two_threads):
    def work(engine, other):
        outgrow_slabs(engine, other)
        assert held(engine.memory) < sum(RISING_SIZES[-2:])

    on_first_of_two_threads(work)
