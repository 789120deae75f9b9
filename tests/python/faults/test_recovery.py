"""Ranks that fall out of step, `recover`, and the fence around a masked rank."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from engine_calls import Combine, Dispatch, dispatch, fails, round_trip
from engine_cases import KIB, MAIN_WAYS, Case, host_barrier, new_engine, patience, run_engines, upload
from test_engine_graphs import CapturedRoundTrip

from tokenferry import Error, InvalidArgument, Masked, OutOfStep, PeerError, PeerLost, Timeout

BASE = Case(tokens=(8,) * 3, experts=9, layout="by_expert")
BOUNDED = BASE.but(capacity=48, max_tokens=8)


def pids_of(process_group):
    pids = [None] * process_group.size()
    dist.all_gather_object(pids, os.getpid(), group=process_group)
    return pids


def fall_out_of_step(engine):
    """Rank 0 times out in a call that the others then reject: it has taken two epochs, and they one."""
    host_barrier(engine.process_group)
    if engine.rank == 0:
        engine.native.timeout = 0.05
        with fails(engine, Timeout):
            Dispatch(engine, BASE).start()
        engine.native.timeout = patience(engine.device)
    host_barrier(engine.process_group)
    if engine.rank != 0:
        with fails(engine, InvalidArgument, "sms"):
            Dispatch(engine, BASE, sms=0).start()
        with fails(engine, (PeerError, Timeout)):
            engine.barrier()


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_ranks_out_of_step_pair_in_no_call_until_they_recover(threads, way):
    def run(engine):
        plan = round_trip(engine, BOUNDED, mailbox=True)
        fall_out_of_step(engine)
        for call in (
            lambda: Dispatch(engine, BOUNDED).start(),
            lambda: Dispatch(engine, BASE).start(),
            lambda: Dispatch(engine, BOUNDED).start(plan),
            lambda: Dispatch(engine, BOUNDED, split=True).start().complete(),
            lambda: Combine(engine, BOUNDED).start(plan),
            lambda: Combine(engine, BOUNDED, split=True).start(plan).complete(),
            engine.barrier,
        ):
            with fails(engine, OutOfStep, "recover"):
                call()
        unfinished = Dispatch(engine, BOUNDED, split=True).start()
        assert engine.recover(7 - engine.rank) == ([], 5)
        with pytest.raises(InvalidArgument, match="recover has ended this call"):
            unfinished.complete()
        Combine(engine, BOUNDED).start(plan).finish()
        for case in (BASE, BOUNDED):
            round_trip(engine, case.but(seed=1))

    run_engines(threads, 3, run, way)


@pytest.mark.parametrize("way", ["default", "two_nodes"])
def test_recover_ends_its_peers_waits_and_masks_a_rank_that_does_not_come(threads, way):
    def run(engine):
        round_trip(engine, BOUNDED)
        host_barrier(engine.process_group)
        if engine.rank == 1:
            with fails(engine, OutOfStep, "rank 0", "recover"):
                engine.barrier()
        if engine.rank != 2:
            engine.native.timeout = 2 + 20 * engine.rank  # One rank's deadline is enough.
            assert engine.recover(3 + engine.rank) == ([2], 3)
            engine.native.timeout = patience(engine.device)
            round_trip(engine, BOUNDED.but(masked=(2,)))
        host_barrier(engine.process_group)
        if engine.rank == 2:
            for call in (engine.barrier, lambda: engine.recover(0), engine.check):
                with fails(engine, Masked, "rank 2 was masked"):
                    call()
        assert engine.native.masked() == [2]

    def run_rank(process_group, device):
        with contextlib.closing(new_engine(process_group, device, way)) as engine:
            run(engine)
            host_barrier(process_group)

    threads(3, run_rank)


@pytest.mark.parametrize("how", ["mask", "recover"])
def test_rows_that_a_lost_rank_sent_ahead_are_not_taken_for_a_survivors(threads, how):
    """In a small call, a cell that rank 2 has filled belongs to rank 1 in another plan."""
    ahead, other = (BOUNDED.but(pattern=lambda _, ids, at=at: ids * 0 + at, top_k=1) for at in (6, 3))

    def run(process_group, device):
        with contextlib.closing(new_engine(process_group, device)) as engine:
            plans = [dispatch(engine, case, split=True).plan for case in (ahead, other)]
            back = Combine(engine, ahead if engine.rank == 2 else other, split=True)
            host_barrier(process_group)
            if engine.rank == 2:
                back.start(plans[0])
                engine.synchronize()
                engine.close()
            host_barrier(process_group)
            if engine.rank != 2:
                engine.call_local("mask_rank", 2) if how == "mask" else engine.recover(0)
                time.sleep(0.2 * engine.rank)  # A GPU that waits then sees the header before the rows.
                back.start(plans[1]).finish()
            host_barrier(process_group)

    threads(3, run)


def lose_two_ranks(process_group, device):
    engine, case = new_engine(process_group, device), Case(tokens=(8,) * 4, layout="by_expert", capacity=64)
    round_trip(engine, case)
    survivors = dist.new_group([0, 1])
    host_barrier(process_group)
    if engine.rank == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(PeerLost) as caught:
        Dispatch(engine, case).start().finish()
    assert caught.value.rank == 3
    if engine.rank == 2:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGKILL)).start()
    if engine.rank == 1:
        time.sleep(1.5)  # Rank 2 dies inside `recover`, after rank 0 has heard from it.
    recovery = engine.recover(10 - engine.rank)
    round_trip(engine, case.but(masked=(2, 3)))
    host_barrier(survivors)
    return recovery


def test_a_second_death_during_recover(on_nodes):
    assert on_nodes(4, lose_two_ranks, may_die=[2, 3])[:2] == [([2, 3], 9)] * 2


def outlive_a_stopped_rank(process_group, device, how):
    """Rank 2 stops inside a transfer, and is continued once the others have filled their memory anew."""
    survivors, pids = dist.new_group([0, 1]), pids_of(process_group)
    engine = new_engine(process_group, device, "two_stage", staging_bytes=768 * KIB)
    rank, large = engine.rank, Case(tokens=(1024,) * 3, experts=9, layout="by_expert")
    plan = engine.plan(large.routing(rank, device))
    x = torch.full((1024, 512), 3.0, device=device)
    out = engine.empty((plan.num_rows, 512), torch.float32)
    kept = upload(torch.arange(64.0)[None], engine, "arena")
    staged = torch.ones(out.shape, device=device)
    engine.synchronize()
    host_barrier(process_group)
    if rank == 2:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGSTOP)).start()
    else:
        engine.native.timeout = 2.0
    with pytest.raises(Error) as caught:
        while True:
            engine.dispatch(x, plan, out=out) if how == "recover" else engine.combine(staged, plan)
            engine.synchronize()
    if rank == 2:
        masked = engine.native.masked()
        host_barrier(process_group)
        return type(caught.value), masked

    try:
        if how == "mask":
            engine.call_local("mask_rank", 2)
            host_barrier(survivors)
            assert shared_files(pids[2]) & shared_files(os.getpid()) == set()
        assert engine.recover(0).lost == [2]
        out.fill_(7)
        engine.synchronize()
        host_barrier(survivors)
        before = engine.state().clone()
        shared = shared_files(pids[2]) & shared_files(os.getpid())
        host_barrier(survivors)
    finally:
        os.kill(pids[2], signal.SIGCONT)
    host_barrier(process_group)
    assert shared == set()
    assert torch.equal(engine.state(), before)
    assert (out == 7).all() and kept.tolist() == [list(range(64))]
    host_barrier(survivors)
    engine.native.timeout = patience(device)
    round_trip(engine, BASE.but(masked=(2,)))
    host_barrier(survivors)
    return None


def shared_files(pid):
    """Return the inodes of the ranks' memory that a process maps. A GPU's does not show here."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:tokenferry" in line}


@pytest.mark.parametrize("how", ["mask", "recover"])
def test_a_stopped_rank_is_fenced_off_and_learns_it(processes, how):
    assert processes(3, outlive_a_stopped_rank, how)[2] == (Masked, [2])


def replay_after_recover(process_group, device):
    survivors, pids = dist.new_group([0, 1]), pids_of(process_group)
    engine = new_engine(process_group, device)
    graph = CapturedRoundTrip(engine, BASE.but(expert_stride=24, max_tokens=8, hidden=512))
    graph.replay_and_check(1)
    host_barrier(process_group)
    if engine.rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
        with fails(engine, Masked):
            graph.graph.replay()
    else:
        try:
            engine.native.timeout = 2.0
            with fails(engine, (Timeout, OutOfStep)):
                graph.graph.replay()
            assert engine.recover(0).lost == [2]
            host_barrier(survivors)
        finally:
            os.kill(pids[2], signal.SIGCONT)
        engine.native.timeout = patience(device)
        graph.case = graph.case.but(masked=(2,))
        graph.replay_and_check(2)
    host_barrier(process_group)


@pytest.mark.gpu
def test_graphs_stay_valid_when_recover_fences_a_rank_off(processes):
    processes(3, replay_after_recover)


@pytest.mark.gpu
def test_hosts_that_hear_of_one_failure_after_different_replays_do_not_pair(threads):
    def run(engine):
        graph = CapturedRoundTrip(engine, BASE.but(expert_stride=24, max_tokens=8, hidden=512))
        ids = graph.send.routing.experts
        good = ids.clone()
        ids.fill_(99)
        graph.graph.replay()
        ids.copy_(good)
        if engine.rank == 0:
            with fails(engine, InvalidArgument, "99"):
                pass
        with fails(engine, Error):
            graph.graph.replay()
        with fails(engine, OutOfStep):
            graph.graph.replay()
        engine.recover(0)
        graph.replay_and_check(1)

    run_engines(threads, 3, run)


@pytest.mark.nodes
@pytest.mark.parametrize("options", [{}, {"mailbox": True}], ids=["whole", "buffered"])
def test_a_node_that_stalls_for_many_timeouts_catches_up(threads, options):
    case = Case(layout="by_expert", capacity=64, max_tokens=16)

    def run(engine):
        round_trip(engine, case)
        for turn in range(2):
            host_barrier(engine.process_group)
            if engine.rank != turn:
                continue
            time.sleep(0.3 * turn)  # Word of the timeouts crosses the network.
            engine.native.timeout = patience(engine.device) if turn else 0.05
            for seed in range(6):
                with fails(engine, PeerError if turn else Timeout):
                    Dispatch(engine, case.but(seed=seed), **options).start()
        engine.native.timeout = patience(engine.device)
        dispatch(engine, case.but(seed=9), **options)

    run_engines(threads, 2, run, "two_nodes")


def test_the_serving_loop_goes_on_without_a_rank_and_replaces_it(device):
    script = Path(__file__).resolve().parents[3] / "examples" / "serve_through_faults.py"
    command = [sys.executable, str(script), "--device", device.type]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        assert f"rank {rank}: without [2]" in done.stdout
        assert re.search(rf"rank {rank}: \d+ answers, [1-9]\d* partial; the last is whole", done.stdout)
    assert re.search(r"rank 2: \d+ answers, 0 partial; the last is whole", done.stdout)
