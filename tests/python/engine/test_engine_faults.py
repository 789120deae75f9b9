"""Late, closed and killed peers, and what a group leaves behind."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from engine_calls import Combine, Dispatch, dispatch, fails, round_trip
from engine_cases import (
    MAIN_WAYS,
    MIB,
    Case,
    host_barrier,
    new_engine,
    open_engine,
    patience,
    run_engines,
    set_mask,
)
from process_resources import held_resources, process_bytes

import tokenferry
from tokenferry import InvalidArgument, PeerLost, Timeout

BASE = Case(layout="by_expert")
BOUNDED = BASE.but(capacity=64)


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_a_late_rank_inside_and_then_past_the_timeout(threads, way):
    def run(engine):
        time.sleep(0.2 * engine.rank)
        plan = round_trip(engine, BOUNDED)
        for operation, make_call in (
            ("plan", lambda: engine.plan(BASE.routing(engine.rank, engine.device))),
            ("dispatch", lambda: Dispatch(engine, BASE).start()),
            ("dispatch", lambda: Dispatch(engine, BOUNDED).start()),
            ("combine", lambda: Combine(engine, BOUNDED).start(plan)),
        ):
            host_barrier(engine.process_group)
            if engine.rank == 0:
                engine.native.timeout = 0.1
                with fails(engine, Timeout, "rank 1", operation, "handshake"):
                    make_call()
                engine.synchronize()  # The error is raised once.
                engine.native.timeout = patience(engine.device)
                if len(engine.node_sizes) > 1:
                    time.sleep(0.5)  # Word of the timeout crosses the network.
            host_barrier(engine.process_group)
            if engine.rank == 1:
                with fails(engine, tokenferry.PeerError, "rank 0", "timed out"):
                    make_call()
            round_trip(engine, BASE.but(seed=1))

    run_engines(threads, 2, run, way)


def test_a_slow_reader_never_returns_sums_of_rows_that_their_owner_has_reused(threads):
    """Rank 0 times out while rank 1 still reads its rows, and then overwrites them."""
    tokens, top_k, hidden = 128, 8, 65536
    case = Case((0, tokens), 16, top_k, pattern=lambda rank, ids: ids % 8, layout="by_expert")

    def run(engine):
        plan = engine.plan(case.routing(engine.rank, engine.device))
        x = engine.empty((plan.num_rows, hidden), torch.bfloat16).fill_(1)
        out = torch.zeros(plan.num_tokens, hidden, dtype=torch.bfloat16, device=engine.device)
        engine.synchronize()
        host_barrier(engine.process_group)
        if engine.rank == 0:
            time.sleep(0.2)
            engine.native.timeout = 0.0001
        try:
            engine.combine(x, plan, partial_sums=False, out=out, sms=1)
            engine.synchronize()
        except (Timeout, tokenferry.PeerError):
            x[:, 0] = 0
        else:
            assert (out.cpu() == top_k).all()

    run_engines(threads, 2, run)


def interrupt_a_wait(process_group, device):
    with open_engine(process_group, device) as engine:
        send = Dispatch(engine, BASE)
        if engine.rank == 0:
            before = signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(KeyboardInterrupt):
                send.start()
            signal.signal(signal.SIGALRM, before)
        host_barrier(process_group)
        if engine.rank == 1:
            with fails(engine, tokenferry.PeerError, "rank 0", "interrupted"):
                send.start()
        round_trip(engine, BASE)


def test_ctrl_c_ends_a_wait_and_leaves_the_group_usable(processes):
    processes(2, interrupt_a_wait)


@pytest.mark.gpu
def test_a_new_timeout_reaches_a_call_that_already_waits(threads):
    def run(engine):
        if engine.rank == 0:
            send = Dispatch(engine, BOUNDED).start()
            with fails(engine, Timeout, "rank 1", "0.125"):
                engine.native.timeout = 0.125
            del send

    run_engines(threads, 2, run)


@pytest.mark.parametrize("launcher", ["threads", "processes"])
def test_no_rank_waits_for_a_peer_that_has_closed(request, device, launcher):
    request.getfixturevalue(launcher)(2, outlive_rank_0)


def outlive_rank_0(process_group, device):
    engine = new_engine(process_group, device)
    round_trip(engine, BASE)
    if engine.rank == 0:
        engine.close()
    host_barrier(process_group)
    if engine.rank == 1:
        for case in (BASE, BOUNDED):
            with fails(engine, PeerLost, "rank 0"):
                Dispatch(engine, case).start()
        engine.close()
    engine.close()
    with pytest.raises(InvalidArgument, match="closed"):
        Dispatch(engine, BASE).start()


@pytest.mark.cpu
def test_a_thread_that_throws_releases_its_waiting_peer(threads):
    seen = []

    def run(process_group, device):
        engine = new_engine(process_group, device)
        if engine.rank == 0:
            time.sleep(0.1)
            raise KeyError("the root cause")
        with fails(engine, PeerLost, "rank 0"):
            Dispatch(engine, BASE).start()
        seen.append("rank 0 is gone")

    with pytest.raises(KeyError, match="the root cause"):
        threads(2, run)
    assert seen == ["rank 0 is gone"]


def survive_rank_2(process_group, device, moment):
    survivors = dist.new_group([0, 1, 3])
    case = Case(tokens=(16,) * 4, layout="by_expert")
    engine = new_engine(process_group, device, "two_stage")
    round_trip(engine, case)
    send = Dispatch(engine, case)
    host_barrier(process_group)
    if engine.rank == 2:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
        if moment == "during":
            send.start()
        time.sleep(60)
    if moment == "during":
        time.sleep(1.0)  # Rank 2 posts its counts, then dies while it waits for ours.
    engine.native.timeout = 5.0
    with fails(engine, (PeerLost, Timeout), "rank 2"):
        send.start()
    engine.native.timeout = patience(device)
    host_barrier(survivors)

    set_mask(engine, 2)
    round_trip(engine, case.but(masked=(2,)))
    engine.close()
    with open_engine(survivors, device) as engine:
        round_trip(engine, Case(tokens=(16,) * 3))
    return "survived"


@pytest.mark.parametrize("moment", ["before", "during"])
def test_survivors_of_a_killed_rank_mask_it_or_build_a_new_group(processes, moment):
    assert processes(4, survive_rank_2, moment, may_die=[2]) == ["survived", "survived", None, "survived"]


def resources(process_group, device):
    held = held_resources(process_group, device)
    memory = {name: process_bytes(name) for name in ("VmSize", "VmRSS")}
    if device.type == "cuda":
        memory["GPU"] = -torch.cuda.mem_get_info()[0]
    return held, memory


def create_and_destroy(process_group, device, count):
    def cycle(index):
        engine = new_engine(process_group, device, "direct")
        dispatch(engine, BASE.but(hidden=16384))
        if index % 2:
            engine.close()

    measured = []
    for cycles in (4, count):
        for index in range(cycles):
            cycle(index)
        measured.append(resources(process_group, device))
        host_barrier(process_group)
    return measured


def test_creating_and_destroying_100_groups_leaks_nothing(processes):
    for (held_before, memory_before), (held, memory) in processes(2, create_and_destroy, 100):
        assert held == held_before
        allowed = {"VmSize": 512 * MIB, "VmRSS": 64 * MIB, "GPU": 64 * MIB}
        assert {
            name: size for name in memory if (size := memory[name] - memory_before[name]) > allowed[name]
        } == {}
