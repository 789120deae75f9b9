"""The arena: what lies in it, how long tensors live, and what happens when it is full."""

import gc

import pytest
import torch
from engine_calls import Combine, Dispatch, combine, dispatch, round_trip
from engine_cases import MIB, Case, held, host_barrier, new_engine, open_engine, run_engines

BASE = Case(layout="by_expert", hidden=2048)


def test_outputs_and_empty_tensors_lie_in_the_arena(threads):
    def run(engine):
        received = dispatch(engine, BASE).x
        assert engine.in_arena(received)
        assert engine.in_arena(received[3:, 5:])
        own = engine.empty((5, 3, 7), torch.float16)
        assert (own.shape, own.dtype, own.device) == ((5, 3, 7), torch.float16, engine.device)
        assert own.is_contiguous() and engine.in_arena(own)
        assert engine.empty((0, 7), torch.float16).shape == (0, 7)
        assert not engine.in_arena(torch.empty(5, device=engine.device))
        with engine.pool(), engine.pool():
            pooled = torch.empty(5, device=engine.device)
        assert engine.in_arena(pooled) == engine.on_gpu
        assert not engine.in_arena(torch.empty(5, device=engine.device))
        peers = engine.process_group.all_gather_object(own)
        assert not engine.in_arena(peers[1 - engine.rank])

    run_engines(threads, 2, run, "direct")


def test_without_an_arena_every_tensor_is_ordinary(threads):
    def run(engine):
        assert not engine.in_arena(dispatch(engine, BASE).x)
        assert not engine.in_arena(engine.empty((5,), torch.float32))
        assert held(engine.memory) == 0

    run_engines(threads, 2, run, "staged")


def fill_the_arena(process_group, device):
    cap = 64 * MIB
    with open_engine(process_group, device, "two_stage", arena_bytes=cap) as engine:
        kept = [engine.empty((MIB,), torch.uint8) for _ in range(80 if engine.rank == 0 else 1)]
        assert engine.in_arena(kept[0])
        assert engine.in_arena(kept[-1]) == (engine.rank != 0)
        assert held(engine.memory) <= cap
        round_trip(engine, BASE.but(hidden=32768), memory="arena")
        kept.clear()
        received = dispatch(engine, BASE).x
        assert engine.in_arena(received)


def test_a_full_arena_falls_back_to_staging(processes):
    processes(2, fill_the_arena)


def grow_the_arena(process_group, device):
    with open_engine(process_group, device, "two_stage") as engine:
        kept, calls = [], []
        for step in range(5):
            kept.append(engine.empty(((3 << 2 * step) * MIB // 4,), torch.uint8))
            case = BASE.but(seed=step, hidden=1024 << step)
            calls.append(Dispatch(engine, case).start())
            combine(engine, case, calls[-1].result.plan, memory="arena")
        assert all(map(engine.in_arena, kept))
        for call in calls:
            call.finish()


def test_peers_follow_a_growing_arena(processes):
    processes(2, grow_the_arena)


def test_dropped_outputs_are_reused(threads):
    def run(engine):
        send = Dispatch(engine, BASE.but(hidden=65536))
        sizes = []
        for _ in range(40):
            send.start()
            engine.synchronize()
            sizes.append(held(engine.memory))
        assert sizes[-1] == sizes[4] > 0
        assert engine.native.fixed_bytes <= 256 * MIB

    run_engines(threads, 2, run, "direct")


def outlive_the_group(process_group, device):
    engine = new_engine(process_group, device, "direct")
    send = Dispatch(engine, BASE, cast="fp8", weights=True).start()
    back = Combine(engine, BASE, memory="arena").start(send.finish().plan)
    back.finish()
    mask = engine.mask()
    host_barrier(process_group)
    engine.close()
    send.engine = back.engine = engine = None
    gc.collect()
    with open_engine(process_group, device, "direct") as successor:
        round_trip(successor, BASE.but(seed=1))
    send.check()
    back.check()
    assert mask.tolist() == [0, 0]


@pytest.mark.parametrize("launcher", ["threads", "processes"])
def test_tensors_and_plans_outlive_their_group(request, device, launcher):
    request.getfixturevalue(launcher)(2, outlive_the_group)
