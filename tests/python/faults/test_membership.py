"""Ranks agree on who is masked, a masked rank writes nothing, and only a quorum goes on."""

import contextlib
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from engine_calls import Combine, Dispatch, dispatch, fails, round_trip
from engine_cases import Case, host_barrier, new_engine, patience, run_engines, set_mask
from test_recovery import pids_of

import tokenferry
from tokenferry import Error, InvalidArgument, Masked, Mismatch, OutOfStep, PeerLost, Timeout

CASE = Case(tokens=(8,) * 3, experts=9, layout="by_expert", expert_stride=24, max_tokens=8)
WITHOUT_2 = CASE.but(masked=(2,))
ON_NODES = pytest.mark.parametrize("way", ["default", "two_nodes"])


def run_and_close(threads, ranks, fn, way="default", **settings):
    """For tests that leave some ranks masked, which `run_engines` would raise."""

    def run(process_group, device):
        with contextlib.closing(new_engine(process_group, device, way, **settings)) as engine:
            host_barrier(process_group)
            fn(engine)
            host_barrier(process_group)

    threads(ranks, run)


@pytest.mark.parametrize("options", [{"mailbox": True}, {"split": True}], ids=["whole", "split"])
@pytest.mark.parametrize("ranks_per_node", [3, 2, 1], ids=["one_node", "two_nodes", "two_nodes_and_more"])
def test_when_one_rank_masks_a_late_one_the_others_follow(threads, capfd, ranks_per_node, options):
    def run(engine):
        round_trip(engine, CASE, **options)
        host_barrier(engine.process_group)
        if engine.rank == 0:
            engine.native.timeout = 1.5  # The others would wait for longer than the test may take.
        if engine.rank != 2:
            round_trip(engine, WITHOUT_2.but(seed=1), **options)
        engine.native.timeout = patience(engine.device)
        host_barrier(engine.process_group)
        time.sleep(0.3 * (ranks_per_node < 3))  # Word of the masking crosses the network.
        for seed in range(2, 5):
            if engine.rank == 2:
                with fails(engine, Masked, "without rank 2"):
                    Dispatch(engine, CASE.but(seed=1), **options).start().complete()
            else:
                round_trip(engine, WITHOUT_2.but(seed=seed), **options)
        assert engine.native.masked() == [2]

    run_and_close(threads, 3, run, mask_on_timeout=True, ranks_per_node=ranks_per_node, timeout=1000)
    log = capfd.readouterr().err
    assert all(f"on rank {rank}, calls go on without rank 2" in log for rank in (0, 1))


def test_a_rank_that_heard_from_the_late_one_in_time_follows_in_its_next_call(threads):
    def run(engine):
        first = Dispatch(engine, WITHOUT_2 if engine.rank == 0 else CASE, split=True)
        if engine.rank != 2:
            first.start()
        host_barrier(engine.process_group)
        if engine.rank == 0:
            engine.native.timeout = 0.2
            first.finish()
            engine.native.timeout = patience(engine.device)
        host_barrier(engine.process_group)
        if engine.rank == 2:
            first.start()
            engine.synchronize()
        # Its header is posted before it learns of the mask.
        second = Dispatch(engine, WITHOUT_2.but(seed=1), split=True).start()
        host_barrier(engine.process_group)
        if engine.rank != 2:
            second.finish()
            round_trip(engine, WITHOUT_2.but(seed=2), split=True)

    run_and_close(threads, 3, run, mask_on_timeout=True)


@pytest.mark.parametrize("rank_0_has_begun", [True, False])
def test_a_masked_rank_cannot_write_its_old_combine(threads, rank_0_has_begun):
    """The cells of rank 2 in the first plan are those of rank 1 in the second."""
    old, new = (CASE.but(pattern=lambda _, ids, at=at: ids * 0 + at, top_k=1) for at in (6, 3))

    def run(engine):
        plans = [dispatch(engine, case, split=True).plan for case in (old, new)]
        back = Combine(engine, old if engine.rank == 2 else new, split=True)
        host_barrier(engine.process_group)
        if engine.rank != 2:
            engine.set_mask(2, True)
        for turn in (1, 0, 2) if rank_0_has_begun else (1, 2, 0):
            if engine.rank == turn:
                back.start(plans[turn != 2])
                engine.synchronize()
            host_barrier(engine.process_group)
        if engine.rank == 2:
            with fails(engine, Masked):
                back.complete()
        else:
            back.finish()

    run_and_close(threads, 3, run, mask_on_timeout=True)


def stop_in_a_send(process_group, device):
    survivors, pids = dist.new_group([0, 1]), pids_of(process_group)
    engine = new_engine(process_group, device, mask_on_timeout=True)
    plan = dispatch(engine, CASE, mailbox=True).plan
    host_barrier(process_group)
    x = torch.ones(3, 24, 256, dtype=torch.bfloat16)
    if engine.rank == 2:
        # Its send waits for signals that never come.
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGSTOP)).start()
        engine.native.timeout = 2.0
        with pytest.raises(Error):
            signals = torch.zeros(3, dtype=torch.int32)
            engine.combine(x, plan, split=True, signals=signals, signal_value=1).receive()
    else:
        try:
            time.sleep(0.5)
            engine.set_mask(2, True)
            with fails(engine, Timeout, "rank 2 is masked", "recover"):
                engine.combine(x, plan, mailbox=True)
            assert engine.recover(0).lost == [2]
            host_barrier(survivors)
        finally:
            os.kill(pids[2], signal.SIGCONT)
        round_trip(engine, WITHOUT_2, mailbox=True)
    host_barrier(process_group)


@pytest.mark.cpu
def test_no_call_succeeds_beside_a_masked_rank_that_stopped_in_its_send(processes):
    processes(3, stop_in_a_send)


def test_mask_finishes_a_split_dispatch_as_its_peers_did(threads):
    def run(engine):
        send = Dispatch(engine, CASE, split=True).start()
        if engine.rank == 1:
            send.finish()
        engine.synchronize()
        host_barrier(engine.process_group)
        if engine.rank != 0:
            engine.call_local("mask_rank", 0)
            plan = send.finish().plan if engine.rank == 2 else send.result.plan
            Combine(engine, CASE, masked=(0,)).start(plan).finish()

    run_and_close(threads, 3, run)


def test_mask_ends_a_split_call_that_the_masked_rank_never_made(threads):
    def run(engine):
        if engine.rank != 2:
            send = Dispatch(engine, CASE, split=True).start()
            engine.call_local("mask_rank", 2)
            with fails(engine, PeerLost, "rank 2"):
                send.complete()
            round_trip(engine, WITHOUT_2, split=True)

    run_and_close(threads, 3, run)


@pytest.mark.parametrize("shrinks", [False, True])
@pytest.mark.parametrize("call", ["barrier", "whole", "mailbox", "split"])
def test_ranks_with_different_masks_complete_no_call(threads, call, shrinks):
    def run(engine):
        set_mask(engine, *[[2], [], [0]][engine.rank])
        # A call that masks tells ranks 0 and 2 that they are masked.
        with fails(engine, Error) if shrinks else fails(engine, Mismatch, "masked"):
            make(engine)

    def make(engine):
        if call == "barrier":
            return engine.barrier()
        send = Dispatch(engine, CASE, **({} if call == "whole" else {call: True})).start()
        return send.complete() if call == "split" else None

    run_and_close(threads, 3, run, mask_on_timeout=shrinks, timeout=3)


def test_a_plan_from_a_call_that_masks_serves_no_combine_in_place(threads):
    def run(engine):
        plan = dispatch(engine, CASE, mailbox=True).plan
        with fails(engine, InvalidArgument, "mailbox"):
            Combine(engine, CASE).start(plan)

    run_engines(threads, 3, run, mask_on_timeout=True)


@ON_NODES
@pytest.mark.parametrize("how", ["shrink", "recover"])
def test_a_pause_of_most_ranks_does_not_let_one_evict_them(threads, way, how):
    def run(engine):
        if engine.rank == 0:
            engine.native.timeout = 0.2
            if how == "shrink":
                with fails(engine, Timeout, "quorum"):
                    engine.barrier()
                assert engine.native.masked() == []
                engine.native.timeout = patience(engine.device)
            else:
                with pytest.raises(Masked, match="1 of the 3"):
                    engine.recover(0)
                engine.close()
        host_barrier(engine.process_group)
        lost = [] if how == "shrink" else [0]
        if engine.rank not in lost:
            assert engine.recover(0).lost == lost
            round_trip(engine, CASE.but(masked=tuple(lost)), mailbox=True)

    run_and_close(threads, 3, run, way, mask_on_timeout=True)


@ON_NODES
@pytest.mark.parametrize("side", [(0, 1), (2, 3), (0, 3)])
def test_half_of_the_ranks_go_on_only_with_the_lowest(threads, way, side):
    def run(engine):
        if engine.rank in side:
            engine.native.timeout = 1.0
            with contextlib.nullcontext() if 0 in side else pytest.raises(Masked, match="quorum"):
                assert engine.recover(0).lost == sorted({0, 1, 2, 3} - {*side})

    run_and_close(threads, 4, run, way)


def test_a_call_ends_at_once_if_any_rank_began_to_recover_before_it(threads):
    def run(engine):
        time.sleep(0.3 * engine.rank)
        if engine.rank != 0:
            with fails(engine, OutOfStep, "rank 0"):
                engine.barrier()
        assert engine.recover(0).lost == []

    run_and_close(threads, 3, run, timeout=10_000)


def outlive_the_others(process_group, device, shrinks):
    engine = new_engine(process_group, device, mask_on_timeout=shrinks)
    round_trip(engine, CASE, mailbox=True)
    host_barrier(process_group)
    if engine.rank != 2:
        time.sleep(0.2)  # Rank 2 leaves the barrier.
        os.kill(os.getpid(), signal.SIGKILL)
    if not shrinks:
        assert engine.recover(0).lost == [0, 1]
    round_trip(engine, CASE.but(masked=(0, 1)), mailbox=True)


@pytest.mark.parametrize("shrinks", [False, True])
def test_ranks_that_are_known_to_have_died_do_not_count(on_nodes, shrinks):
    on_nodes(3, outlive_the_others, shrinks, may_die=[0, 1])


@pytest.mark.parametrize("mistake", [InvalidArgument, Mismatch])
def test_the_recovery_loop_raises_a_mistake_in_the_input(threads, mistake):
    def run(process_group, device):
        with tokenferry.Group(process_group) as group, pytest.raises(mistake):
            x = torch.ones(1, 8 + 8 * group.rank * (mistake is Mismatch), device=device)
            ids = torch.full((1, 1), 99 if mistake is InvalidArgument else 0, device=device)
            host_barrier(process_group)
            for _ in range(3):
                try:
                    group.dispatch(x, tokenferry.Routing(ids, 2, capacity=2))
                    group.synchronize()
                except Error:
                    group.recover()

    threads(2, run)


def die_asleep(process_group, device):
    engine, survivors = new_engine(process_group, device), dist.new_group([0, 1])
    round_trip(engine, CASE)
    engine.memory.sleep()
    if engine.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(PeerLost, match="rank 2"):
        engine.memory.wake()
    with fails(engine, Error):
        engine.barrier()
    assert engine.recover(0).lost == [2]
    round_trip(engine, WITHOUT_2)
    engine.memory.sleep()
    engine.memory.wake()
    round_trip(engine, WITHOUT_2)
    host_barrier(survivors)


def test_recover_follows_a_death_in_sleep(processes):
    processes(3, die_asleep, may_die=[2])
