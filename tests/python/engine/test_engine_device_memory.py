"""The arena on a GPU: streams, graphs, a full device, and PyTorch's other allocators."""

import os
import subprocess
import sys

import pytest
import torch
from engine_calls import round_trip
from engine_cases import MIB, Case, host_barrier, open_engine, stall
from test_engine_graphs import STRIDED, CapturedRoundTrip

import tokenferry

pytestmark = pytest.mark.gpu


def replay_after_sleep(process_group, device):
    with open_engine(process_group, device) as engine:
        graphs = [
            CapturedRoundTrip(engine, STRIDED.but(hidden=65536)),
            CapturedRoundTrip(engine, STRIDED, split=True),
        ]
        for seed in range(3):
            for graph in graphs:
                graph.replay_and_check(seed)
            engine.memory.trim()
            engine.memory.sleep()
            engine.memory.wake()
        host_barrier(process_group)


def test_graphs_stay_valid_through_trim_and_sleep(processes):
    processes(2, replay_after_sleep)


@pytest.fixture
def group(device):
    torch.cuda.empty_cache()
    with tokenferry.Group(tokenferry.ThreadRank.create(1)[0], device=device) as group:
        yield group


def test_emptying_the_cache_does_not_end_a_capture(group):
    counter, graph = torch.zeros(1, device=group.device), torch.cuda.CUDAGraph()
    idle = group.empty(64 * MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        del idle
        graph.capture_begin()
        counter += 1
        torch.cuda.empty_cache()
        graph.capture_end()
    graph.replay()
    assert counter.item() == 1


def test_addresses_pass_to_another_stream_only_when_the_first_is_done_with_them(group):
    group.empty(512 * MIB, dtype=torch.uint8).fill_(0)
    group.trim()
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(first):
        written, neighbour = (group.empty(64 * MIB, dtype=torch.uint8) for _ in range(2))
        stall(group.device, 1.0)
        written.fill_(1)
        del written
        group.empty(128 * MIB, dtype=torch.uint8)  # Drops the slab of `written`.
    with torch.cuda.stream(second):
        other = group.empty(64 * MIB, dtype=torch.uint8).fill_(2)
    torch.cuda.synchronize()
    assert group.in_arena(other) and group.in_arena(neighbour) and bool((other == 2).all())


def test_the_whole_device_is_shared_with_pytorch(group):
    size = torch.cuda.mem_get_info()[0] * 6 // 10
    for _ in range(2):
        assert group.in_arena(group.empty(size, dtype=torch.uint8))
        torch.empty(size, dtype=torch.uint8, device=group.device)
        assert group.memory().idle == 0
    kept = group.empty(size, dtype=torch.uint8)
    with pytest.raises(torch.OutOfMemoryError):
        group.empty(size // 6 * 5, dtype=torch.uint8)
    assert group.memory().live == kept.nbytes


def exchange(process_group):
    with open_engine(process_group, torch.device("cuda", torch.cuda.current_device()), "direct") as engine:
        for hidden in (2048, 65536, 32768):
            round_trip(engine, Case(tokens=(256, 256), layout="by_expert", hidden=hidden), memory="arena")
        engine.memory.trim()
        assert engine.memory.use().idle == 0
        return engine.in_arena(engine.empty((100 * MIB,), torch.uint8))


@pytest.mark.parametrize(
    ("setting", "in_place", "finding"),
    [
        ("backend:cudaMallocAsync", False, "calls are staged"),
        ("max_split_size_mb:24", True, "written in place"),
    ],
)
def test_other_allocators(monkeypatch, device, setting, in_place, finding):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    command = [sys.executable, "-m", "tokenferry", "doctor", "--device", "cuda", "--ranks", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ) as doctor:
        assert tokenferry.launch(exchange, 2, device=device) == [in_place] * 2
        (line,) = [line for line in doctor.stdout if " allocator " in line]
    assert doctor.returncode == 0 and line.startswith("warning") and finding in line
