"""Memory that comes back: trimming, sleep, dropped groups, and ranges set aside after a timeout."""

import gc
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from engine_calls import Dispatch, fails, round_trip
from engine_cases import MIB, Case, held, host_barrier, new_engine, open_engine, patience, run_engines, stall

import tokenferry
from tokenferry import InvalidArgument, PeerLost, Timeout

BASE = Case(layout="by_expert", hidden=2048)
BOUNDED = BASE.but(capacity=64)
CHUNK = 32 * MIB


def mapped_bytes():
    """Return the shared memory of all ranks that this process has mapped, on the CPU."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:tokenferry" in line]
    return sum(int(end, 16) - int(begin, 16) for begin, end in (line.split()[0].split("-") for line in lines))


def footprint(device):
    """On a GPU, other programs change this too."""
    return mapped_bytes() if device.type == "cpu" else -torch.cuda.mem_get_info()[0]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def marked(engine, nbytes):
    """Return a tensor in the arena whose ends hold a pattern, and a check of that."""
    tensor, pattern = engine.empty((nbytes,), torch.uint8), torch.arange(200, dtype=torch.uint8) + engine.rank
    tensor[:200].copy_(pattern)
    tensor[-200:].copy_(pattern)
    return (
        tensor,
        lambda: torch.equal(tensor[:200].cpu(), pattern) and torch.equal(tensor[-200:].cpu(), pattern),
    )


def quietly(engine, action):
    """Run what waits for the whole device while no rank has a call under way."""
    engine.synchronize()
    host_barrier(engine.process_group)
    result = action()
    host_barrier(engine.process_group)
    return result


def trim_around_a_live_tensor(process_group, device):
    with open_engine(process_group, device, "direct") as engine:
        assert engine.memory.use() == (0, 0, engine.native.fixed_bytes)
        for _ in range(2):
            dropped = engine.empty((4 * CHUNK,), torch.uint8)
            kept, intact = marked(engine, 2 * CHUNK)
            assert engine.memory.use()[:2] == (6 * CHUNK, 0)
            del dropped
            assert engine.memory.use()[:2] == (2 * CHUNK, 4 * CHUNK)
            assert quietly(engine, engine.memory.trim) == 4 * CHUNK
            assert engine.memory.use()[:2] == (2 * CHUNK, 0) and intact() and engine.in_arena(kept)
            round_trip(engine, BASE.but(hidden=32768), memory="arena")
            del kept, intact
            quietly(engine, engine.memory.trim)
            assert held(engine.memory) == 0


@pytest.mark.parametrize("launcher", ["threads", "processes"])
def test_trim_returns_what_is_idle_and_the_arena_grows_back(request, device, launcher):
    request.getfixturevalue(launcher)(2, trim_around_a_live_tensor)


def trim_between_calls(process_group, device):
    with open_engine(process_group, device, "direct") as engine:
        for step in range(9):
            if engine.rank == step % 3:
                stall(device, 0.01)
            round_trip(engine, BASE.but(tokens=(16,) * 3, seed=step), memory="arena")
            if engine.rank == step // 3:
                engine.memory.trim()


def test_a_rank_trims_alone_while_its_peers_go_on(processes):
    processes(3, trim_between_calls)


def follow_the_footprint(process_group, device):
    """Rank 0 gives up memory in each way, and rank 1 does nothing for it."""
    gc.collect()
    host_barrier(process_group)
    start = footprint(device)
    engine = new_engine(process_group, device, "direct")
    round_trip(engine, BASE)
    quietly(engine, engine.memory.trim)
    opened, fixed = footprint(device), engine.native.fixed_bytes
    host_barrier(process_group)

    def settles_at(nbytes):
        host_barrier(process_group)
        assert eventually(lambda: abs(footprint(device) - opened - nbytes) < CHUNK), (nbytes, start, opened)
        host_barrier(process_group)

    large = engine.empty((8 * CHUNK,), torch.uint8) if engine.rank == 0 else None
    settles_at(8 * CHUNK)
    engine.memory.sleep()
    settles_at(-2 * fixed)
    engine.memory.wake()
    settles_at(8 * CHUNK)
    del large
    if engine.rank == 0:
        engine.memory.trim()
    settles_at(0)
    if engine.rank == 0:
        engine.empty((8 * CHUNK,), torch.uint8)
        gc.disable()
        del engine
        gc.enable()
        settles_at(-fixed if device.type == "cuda" else -2 * fixed)
        return
    settles_at(-fixed)
    with fails(engine, PeerLost, "rank 0"):
        Dispatch(engine, BOUNDED).start()


def test_the_whole_device_gets_the_memory_back(processes):
    processes(2, follow_the_footprint)


def receive_from_a_rank_that_left(process_group, device):
    engine = new_engine(process_group, device)
    send = Dispatch(engine, BOUNDED.but(max_tokens=16), split=True).start()
    if engine.rank == 0:
        send.finish()
        engine.close()
    host_barrier(process_group)
    if engine.rank == 1:
        time.sleep(0.3)  # Time to let go of rank 0, were that allowed.
        engine.memory.trim()
        send.finish()
        engine.close()


def test_a_message_outlives_its_sender(processes):
    processes(2, receive_from_a_rank_that_left)


def sleep_and_wake(process_group, device):
    with open_engine(process_group, device, "direct") as engine:
        send = Dispatch(engine, BASE, weights=True).start()
        plan = send.finish().plan
        kept, intact = marked(engine, CHUNK + 5000)
        for step in range(2):
            engine.memory.wake()
            split = Dispatch(engine, BOUNDED.but(max_tokens=16, seed=step), split=True).start()
            engine.memory.sleep()
            engine.memory.sleep()
            assert engine.memory.use() == (0, 0, 0) and engine.memory.trim() == 0
            for call in (engine.barrier, engine.mask, engine.pool, lambda: engine.empty((1,), torch.uint8)):
                with pytest.raises(InvalidArgument, match="asleep"):
                    call()
            with pytest.raises(InvalidArgument, match="asleep"):
                send.start(plan)
            engine.memory.wake()
            assert intact() and engine.in_arena(kept)
            send.check()
            split.finish()
            send.start(plan).finish()
            round_trip(engine, BASE.but(seed=step), memory="arena")


@pytest.mark.parametrize("launcher", ["threads", "processes"])
def test_tensors_and_plans_survive_sleep(request, device, launcher):
    request.getfixturevalue(launcher)(2, sleep_and_wake)


def sleep_late(process_group, device):
    with open_engine(process_group, device) as engine:
        round_trip(engine, BASE)
        host_barrier(process_group)
        if engine.rank == 0:
            engine.native.timeout = 0.05
            with pytest.raises(Timeout, match="rank 1"):
                engine.memory.sleep()
            with pytest.raises(Timeout, match="rank 1"):
                engine.memory.wake()
            engine.native.timeout = patience(device)
        host_barrier(process_group)
        if engine.rank == 1:
            engine.memory.sleep()
        engine.memory.wake()
        round_trip(engine, BASE.but(seed=1))


@pytest.mark.parametrize("launcher", ["threads", "processes"])
def test_a_group_recovers_from_a_rank_that_sleeps_too_late(request, device, launcher):
    request.getfixturevalue(launcher)(2, sleep_late)


def leave_asleep(process_group, device):
    engine = new_engine(process_group, device)
    engine.memory.sleep()
    if engine.rank == 1:
        with pytest.raises(PeerLost, match="rank 0"):
            engine.memory.wake()
    engine.close()


@pytest.mark.parametrize("launcher", ["threads", "processes"])
def test_wake_names_a_rank_that_left_meanwhile(request, device, launcher):
    request.getfixturevalue(launcher)(2, leave_asleep)


def test_a_group_on_two_nodes_refuses_to_sleep_but_trims(threads):
    def run(engine):
        with pytest.raises(InvalidArgument, match="2 nodes"):
            engine.memory.sleep()
        round_trip(engine, BASE)
        quietly(engine, engine.memory.trim)
        assert held(engine.memory) == 0
        round_trip(engine, BASE)

    run_engines(threads, 2, run, "two_nodes")


def test_a_hundred_timeouts_do_not_use_up_the_arena(threads):
    case = BOUNDED.but(hidden=16384)

    def run(engine):
        send = Dispatch(engine, case)
        for late, error in ((0, Timeout), (1, tokenferry.Error)):
            engine.native.timeout = 0.002
            for _ in range(100 if engine.rank == late else 0):
                with fails(engine, error):
                    send.start()
            host_barrier(engine.process_group)
        engine.native.timeout = patience(engine.device)
        host_barrier(engine.process_group)
        assert engine.in_arena(send.start().finish().x)
        assert held(engine.memory) <= 2 * CHUNK

    gc.disable()  # A failed call's outputs must not wait for the collector.
    try:
        run_engines(threads, 2, run, "direct", arena_bytes=2 * CHUNK)
    finally:
        gc.enable()


def stop_inside_a_call(process_group, device):
    with open_engine(process_group, device, "direct") as engine:
        send = Dispatch(engine, BOUNDED)
        plan = send.start().finish().plan
        processes = [None, None]
        torch.distributed.all_gather_object(processes, os.getpid(), group=process_group)
        if engine.rank == 1:
            with fails(engine, tokenferry.PeerError, "rank 0"):
                send.start(plan)
        else:
            time.sleep(0.5)  # Rank 1 announces its call, and waits.
            os.kill(processes[1], signal.SIGSTOP)
            try:
                engine.native.timeout = 0.05
                with fails(engine, Timeout, "rank 1"):
                    send.start(plan)
                send.result = None
                assert not engine.in_arena(engine.empty((100,), torch.uint8))
                assert engine.memory.trim() == 0
            finally:
                os.kill(processes[1], signal.SIGCONT)
            engine.native.timeout = patience(device)
        host_barrier(process_group)
        assert engine.in_arena(send.start(plan).finish().x)


@pytest.mark.cpu
def test_nothing_is_reused_or_unmapped_while_a_peer_is_inside_a_failed_call(processes):
    processes(2, stop_inside_a_call)
