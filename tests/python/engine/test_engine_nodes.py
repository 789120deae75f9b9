"""Groups with several nodes, over UCX on loopback. The way "two_nodes" takes the other suites there too."""

import contextlib
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from engine_calls import Combine, Dispatch, combine, dispatch, fails, round_trip
from engine_cases import (
    KIB,
    MIB,
    Case,
    host_barrier,
    new_engine,
    open_engine,
    patience,
    run_engines,
    set_mask,
    stall,
)
from test_engine_properties import check_random_calls

import tokenferry
from tokenferry import Group, InvalidArgument, Masked, Mismatch, PeerError, PeerLost, Timeout

pytestmark = pytest.mark.nodes

SMALL = {"staging_bytes": 12 * MIB}
IN_ROUNDS = {**SMALL, "tuning": {"decode_tokens": 0}}
MANY_ROUNDS = {**SMALL, "tuning": {"decode_tokens": 0, "round_bytes": 4 * KIB}}
BASE = Case(tokens=(16,) * 4, layout="by_expert")
BOUNDED = BASE.but(capacity=128)
STRIDED = BASE.but(expert_stride=64, max_tokens=16)
SHAPES = {"2x2": (4, 2), "3x1": (3, 1), "3+2": (5, 3), "2+2+1": (5, 2), "2x8": (16, 8)}


@pytest.mark.parametrize(
    ("shape", "settings", "cases"),
    [
        *[(shape, MANY_ROUNDS, 10) for shape in ("2x2", "3x1", "3+2", "2+2+1")],
        *[(shape, SMALL, 10) for shape in ("2x2", "3x1", "2+2+1")],
        ("2x2", IN_ROUNDS, 10),
        ("2x2", {**IN_ROUNDS, "staging_bytes": 96 * KIB}, 8),  # Rows are sliced.
        ("3+2", {**IN_ROUNDS, "staging_bytes": 768 * KIB}, 10),  # Rounds are sized from the counts.
        (
            "3+2",
            {**SMALL, "tuning": {"mail_bytes": MIB}},
            10,
        ),  # Some ranks have room for messages, and some not.
        ("2x2", {**MANY_ROUNDS, "sms": 1}, 4),
        ("2x8", SMALL, 1),
        ("2x8", IN_ROUNDS, 2),
    ],
)
def test_random_calls_across_nodes(threads, shape, settings, cases):
    ranks, per_node = SHAPES[shape]
    run_engines(
        threads,
        ranks,
        lambda engine: check_random_calls(engine, f"{shape} {settings}", cases),
        ranks_per_node=per_node,
        **settings,
    )


@pytest.mark.parametrize(("shape", "cases"), [("2x2", 12), ("3x1", 8), ("3+2", 6), ("2x8", 1)])
def test_random_buffered_calls(threads, shape, cases):
    ranks, per_node = SHAPES[shape]
    run_engines(
        threads,
        ranks,
        lambda engine: check_random_calls(engine, shape, cases, mailbox=True),
        ranks_per_node=per_node,
        mailbox_bytes=Group.mailbox_bytes_for(70, 9, 4 * 2880, min(ranks - 1, per_node + 1)) + MIB,
        **SMALL,
    )


def random_calls_in_a_process(process_group, device):
    with open_engine(
        process_group, device, ranks_per_node=2, mailbox_bytes=128 * MIB, **MANY_ROUNDS
    ) as engine:
        check_random_calls(engine, "nodes of processes", 6)
        check_random_calls(engine, "mail of processes", 3, mailbox=True)


def test_random_calls_between_nodes_of_processes(processes):
    processes(4, random_calls_in_a_process)


def test_nodes_and_transports_are_reported(threads, monkeypatch):
    def run(engine):
        return engine.node_sizes, engine.native.transports

    assert run_engines(threads, 3, run) == [([3], "")] * 3
    monkeypatch.setenv("TOKENFERRY_RANKS_PER_NODE", "2")
    for sizes, transports in run_engines(threads, 3, run, **SMALL):
        assert sizes == [2, 1]
        assert "UCX 1." in transports and "tcp/lo" in transports
    assert run_engines(threads, 3, run, ranks_per_node=3) == [([3], "")] * 3


@pytest.mark.parametrize(
    ("variable", "value", "kind", "words"),
    [
        ("TOKENFERRY_RANKS_PER_NODE", "two", InvalidArgument, "TOKENFERRY_RANKS_PER_NODE is 'two'"),
        ("TOKENFERRY_RANKS_PER_NODE", "0", InvalidArgument, "positive"),
        ("TOKENFERRY_NET_MEMORY", "disk", InvalidArgument, "'host' or 'device'"),
        ("TOKENFERRY_UCX_LIBRARY", "/nonexistent/libucp.so", tokenferry.Error, "pip install libucx-cu13"),
    ],
)
def test_a_bad_setting_is_named(threads, monkeypatch, variable, value, kind, words):
    monkeypatch.setenv("TOKENFERRY_RANKS_PER_NODE", "1")
    monkeypatch.setenv(variable, value)
    with pytest.raises(kind, match=words):
        run_engines(threads, 2, lambda engine: None, **SMALL)


def test_one_node_needs_no_ucx(threads, monkeypatch):
    monkeypatch.setenv("TOKENFERRY_UCX_LIBRARY", "/nonexistent/libucp.so")
    run_engines(threads, 4, lambda engine: round_trip(engine, BASE))


def test_ranks_must_agree_on_the_nodes(threads):
    with pytest.raises(Mismatch, match="ranks_per_node"):
        threads(2, lambda ranks, device: new_engine(ranks, device, ranks_per_node=1 + ranks.rank()))


def test_bad_calls_leave_the_nodes_in_step(threads):
    def run(engine):
        plan = dispatch(engine, STRIDED, mailbox=True).plan
        with fails(engine, Mismatch, "hybrid"):
            Dispatch(engine, BOUNDED, hybrid=engine.rank != 3).start()
        with fails(engine, Mismatch, "node_sums"):
            Combine(engine, STRIDED, node_sums=engine.rank != 0).start(plan)
        with fails(engine, InvalidArgument, "node_sums", "mailbox"):
            Combine(engine, STRIDED, node_sums=True, mailbox=True).start(plan)
        with fails(engine, InvalidArgument, "mailbox_bytes", "nodes"):
            Dispatch(engine, STRIDED.but(hidden=6000), mailbox=True).start()
        with fails(engine, InvalidArgument, "staging_bytes", "nodes"):
            Combine(engine, STRIDED, hidden=4096, partial_sums=False, node_sums=False).start(plan)
        round_trip(engine, BASE)

    run_engines(threads, 4, run, ranks_per_node=2, mailbox_bytes=MIB, staging_bytes=12 * KIB)


@pytest.mark.parametrize("experts", [4, 32])
def test_the_advertised_mailbox_holds_the_worst_routing(threads, experts):
    local = experts // 4
    case = STRIDED.but(experts=experts, top_k=4, hidden=1000, pattern=lambda rank, ids: ids % local)

    def run(engine):
        round_trip(engine, case, split=True)
        dispatch(engine, case, split=True, cast="fp8", weights=True, aux_weights=True)

    size = Group.mailbox_bytes_for(16, 4, 2000, 3, local)
    run_engines(threads, 4, run, ranks_per_node=1, mailbox_bytes=size, **SMALL)


@pytest.mark.parametrize("hybrid", [True, False])
def test_a_row_crosses_the_network_once_per_node_or_rank(threads, hybrid):
    case = Case(tokens=(64,) * 4, experts=32, top_k=8, hidden=4096, layout="by_expert")
    holder = (lambda rank: rank // 2) if hybrid else (lambda rank: rank)
    crossings = {
        (source, token, holder(rank))
        for rank, receiver in enumerate(case.placement.receivers)
        for source, token in receiver.tokens
        if source // 2 != rank // 2
    }

    def run(engine):
        def sent():
            host_barrier(engine.process_group)
            total = engine.native.network_bytes
            host_barrier(engine.process_group)
            return total

        before = sent()
        plan = dispatch(engine, case, weights=True, hybrid=hybrid).plan
        between = sent()
        combine(engine, case, plan, weights=True, node_sums=hybrid)
        return between - before, sent() - between

    least = len(crossings) * 2 * case.hidden
    for sizes in zip(*run_engines(threads, 4, run, ranks_per_node=2, **IN_ROUNDS), strict=True):
        assert least <= sum(sizes) <= 1.05 * least


@pytest.mark.parametrize("settings", [MANY_ROUNDS, SMALL], ids=["rounds", "buffered"])
@pytest.mark.parametrize("masked", [(0,), (1, 4), (0, 1, 2), (3, 4, 1, 2)])
def test_other_ranks_carry_for_masked_ones(threads, masked, settings):
    case = Case(tokens=(30,) * 5, experts=15, top_k=4, layout="by_expert")

    def run(engine):
        set_mask(engine, *masked)
        round_trip(engine, case.but(masked=masked))
        set_mask(engine)
        round_trip(engine, case)

    run_engines(threads, 5, run, ranks_per_node=3, **settings)


@pytest.mark.parametrize("settings", [MANY_ROUNDS, SMALL], ids=["rounds", "buffered"])
def test_a_rank_that_sat_out_may_be_back_before_the_others_begin(threads, settings):
    def run(engine):
        set_mask(engine, 3)
        if engine.rank != 3:
            stall(engine.device, 0.3)
        round_trip(engine, BASE.but(masked=(3,)))
        set_mask(engine)
        round_trip(engine, BASE)

    run_engines(threads, 4, run, ranks_per_node=2, **settings)


def test_a_buffered_call_masks_a_late_rank_and_zeroing_the_state_takes_it_back(threads):
    def run(engine):
        round_trip(engine, STRIDED, mailbox=True)
        host_barrier(engine.process_group)
        if engine.rank != 3:
            engine.native.timeout = 1.5
            round_trip(engine, STRIDED.but(masked=(3,)), mailbox=True)
            assert engine.native.masked() == [3]
            engine.native.timeout = patience(engine.device)
        host_barrier(engine.process_group)
        if engine.rank == 3:
            time.sleep(0.3)  # Word of the masking crosses the network.
            with fails(engine, Masked, "without rank 3"):
                Dispatch(engine, STRIDED, mailbox=True).start()
        host_barrier(engine.process_group)
        engine.reset()
        engine.synchronize()
        host_barrier(engine.process_group)
        for seed in range(3):
            round_trip(engine, STRIDED.but(seed=seed), mailbox=seed != 1)

    run_engines(threads, 4, run, ranks_per_node=2, mask_on_timeout=True, **SMALL)


@pytest.mark.parametrize("earlier_calls", [0, 2])
@pytest.mark.parametrize("gives_up", [False, True])
def test_nothing_that_is_on_its_way_at_a_reset_reaches_a_later_call(
    threads, monkeypatch, earlier_calls, gives_up
):
    monkeypatch.setenv("TOKENFERRY_NET_DELAY_US", "100000")
    case = Case(tokens=(16,) * 3, layout="by_expert", expert_stride=48, max_tokens=16)

    def run(engine):
        for _ in range(earlier_calls):
            dispatch(engine, case, split=True)
        host_barrier(engine.process_group)
        if engine.rank == 0:
            missed = Dispatch(engine, case.but(seed=9), split=True).start()
            if gives_up:
                engine.native.timeout = 0.001
                with fails(engine, Timeout):
                    missed.complete()
                engine.native.timeout = patience(engine.device)
        for step in engine.synchronize, engine.reset, engine.synchronize:
            step()
            host_barrier(engine.process_group)
        time.sleep(0.2 * (engine.rank == 0))
        for seed in range(4):
            dispatch(engine, case.but(seed=seed), split=True)

    run_engines(threads, 3, run, ranks_per_node=1, **SMALL)


def test_a_message_is_delivered_after_its_sender_has_closed(threads):
    case = Case(tokens=(64, 64), hidden=16384, capacity=128)

    def run(process_group, device):
        with contextlib.closing(new_engine(process_group, device, "two_nodes", **SMALL)) as engine:
            send = Dispatch(engine, case, split=True)
            host_barrier(process_group)
            send.start()
            if engine.rank == 0:
                send.finish()
                engine.close()
            host_barrier(process_group)
            if engine.rank == 1:
                send.finish()
                with fails(engine, PeerLost, "rank 0"):
                    engine.barrier()

    threads(2, run)


@pytest.mark.cpu
@pytest.mark.parametrize("settings", [IN_ROUNDS, SMALL], ids=["rounds", "buffered"])
def test_an_index_out_of_range_from_the_wire_is_refused(threads, settings):
    def run(engine):
        plan = dispatch(engine, BASE).plan
        if engine.rank == 0:
            routes = plan._field("routes").view(-1, 4)
            routes[:, 2] = -5
            routes[routes[:, 0] < 4, 0] = -1  # Only the other node hears of them.
        # The first node may have finished before it hears of the failure.
        refusal = pytest.raises(
            PeerError, match=rf"rank 0 sent (rank {engine.rank}|a peer) a size or an index out of range"
        )
        with refusal if engine.rank >= 2 else contextlib.suppress(PeerError):
            Dispatch(engine, BASE).start(plan)
        assert engine.recover(0).lost == []
        round_trip(engine, BASE)

    run_engines(threads, 4, run, ranks_per_node=2, **settings)


def survive_rank_2(process_group, device, how):
    survivors = dist.new_group([0, 1, 3])
    engine = new_engine(process_group, device, ranks_per_node=2, staging_bytes=3 * MIB)
    round_trip(engine, BASE)
    large = Case(tokens=(4096,) * 4, top_k=1).routing(engine.rank, device)
    x = torch.ones(4096, 4096, dtype=torch.bfloat16, device=device)
    plan = engine.plan(large)
    processes = [None] * 4
    dist.all_gather_object(processes, os.getpid(), group=process_group)
    engine.native.timeout = 3.0
    if engine.rank == 2:
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), getattr(signal, how)))
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    with fails(engine, (PeerLost, Timeout, PeerError, tokenferry.OutOfStep)):
        while True:
            engine.dispatch(x, plan)
            engine.synchronize()
    try:
        assert engine.recover(0).lost == [2]
        engine.native.timeout = patience(device)
        round_trip(engine, BASE.but(masked=(2,)))
        round_trip(engine, STRIDED.but(masked=(2,)), split=True)
        host_barrier(survivors)
    finally:
        if engine.rank == 0 and how == "SIGSTOP":
            os.kill(processes[2], signal.SIGKILL)
    engine.close()
    return "survived"


@pytest.mark.parametrize("how", ["SIGKILL", pytest.param("SIGSTOP", marks=pytest.mark.cpu)])
def test_survivors_go_on_without_a_rank_that_stops_in_mid_transfer(processes, how):
    assert processes(4, survive_rank_2, how, may_die=[2]) == ["survived", "survived", None, "survived"]


def outlive_the_other_node(process_group, device):
    engine = new_engine(process_group, device, "two_nodes", **SMALL)
    round_trip(engine, Case())
    host_barrier(process_group)
    if engine.rank == 1:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    with fails(engine, PeerLost, "rank 1"):
        engine.barrier()
    return "told"


def test_a_dead_node_is_noticed_without_a_timeout(processes):
    assert processes(2, outlive_the_other_node, may_die=[1]) == ["told", None]
