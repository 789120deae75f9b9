"""Operands that overlap or hide their values, odd arguments, and processes that end at awkward moments."""

import copy
import os
import random
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from engine_cases import host_barrier

import tokenferry
from tokenferry import Group, InvalidArgument, PeerError, PeerLost, Routing, ThreadRank

TOKENS, HIDDEN = 6, 8


@pytest.fixture
def alone(device):
    with Group(ThreadRank.create(1)[0], device=device) as group:
        yield group


def identity(group, **sizes):
    return group.plan(Routing(torch.zeros(TOKENS, 1, dtype=torch.int64, device=group.device), 1, **sizes))


def test_an_output_is_refused_exactly_if_it_shares_an_element_with_an_input(alone):
    plan, draw, verdicts = identity(alone), random.Random(0), set()
    places = torch.arange(400)

    def draw_view():
        return (
            (TOKENS, HIDDEN),
            (draw.choice([8, 16, 16, 24, 17]), 1),
            draw.choice([0, 8, draw.randrange(200)]),
        )

    for turn in range(200):
        memory = places.float().to(alone.device)
        source, target = draw_view(), draw_view()
        x, out = memory.as_strided(*source), memory.as_strided(*target)
        expected = x.clone()
        overlaps = torch.isin(places.as_strided(*source), places.as_strided(*target)).any().item()
        verdicts.add(overlaps)
        call = alone.combine if turn % 2 else alone.dispatch
        if overlaps:
            with pytest.raises(InvalidArgument, match="out overlaps x"):
                call(x, plan, out=out)
        else:
            assert torch.equal(call(x, plan, out=out).x, expected)
    assert verdicts == {False, True}


def test_every_input_is_kept_apart_from_the_output_but_a_bias_may_be_it(alone):
    plan = identity(alone, layout="by_expert")
    memory = torch.ones(TOKENS + 1, HIDDEN, device=alone.device)
    x, out = torch.ones(TOKENS, HIDDEN, device=alone.device), memory[:TOKENS]
    for call, name, operand in (
        (alone.dispatch, "weights", out[:, 3:4]),
        (alone.dispatch, "scales", memory[1:]),
        (alone.combine, "weights", out[:, 3:4]),
        (alone.combine, "values", out[:, 0]),
        (alone.combine, "bias", memory[1:]),
    ):
        with pytest.raises(InvalidArgument, match=f"out overlaps {name}"):
            call(x, plan, out=out, **{name: operand})
    with pytest.raises(InvalidArgument, match="out overlaps the routing"):
        alone.dispatch(x, Routing(out.view(torch.int32)[:, :1], 1, capacity=TOKENS), out=out)
    assert (alone.combine(x, plan, bias=out, out=out).x == 2).all()


def test_autograd_notices_a_write_to_what_it_saved(alone):
    plan, x = identity(alone, capacity=TOKENS), torch.ones(TOKENS, HIDDEN, device=alone.device)
    for call in (alone.dispatch, alone.combine):
        saved = torch.zeros_like(x)
        loss = (torch.ones_like(x, requires_grad=True) * saved).sum()
        call(x, plan, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        assert alone.dispatch(x, plan, out=torch.zeros_like(x)).x.all()


def test_lazy_views_give_the_values_that_they_show(alone):
    plan = identity(alone, layout="by_expert")
    waves = torch.randn(TOKENS, HIDDEN, dtype=torch.complex64).to(alone.device).conj()
    x, column = torch._neg_view(waves.real.contiguous()), waves.imag[:, :1]
    got = alone.dispatch(waves, plan, scales=x, weights=column)
    assert torch.equal(got.x, waves) and torch.equal(got.scales, x) and torch.equal(got.weights, column[:, 0])
    back = alone.combine(x, plan, weights=column, bias=x, values=column[:, 0])
    torch.testing.assert_close(back.x, x + column * x)
    assert torch.equal(back.values, column)
    with pytest.raises(InvalidArgument, match="out is a negated"):
        alone.combine(x, plan, out=torch._neg_view(torch.empty_like(x)))


def test_odd_arguments_work_or_raise_the_documented_error(alone):
    for shape in ((np.int64(2), 3), ((2, np.int32(3)),), (torch.Size([2, 3]),), (torch.tensor(2), 3)):
        assert alone.empty(*shape).shape == (2, 3)
    assert alone.empty(np.int64(2)).shape == (2,)
    plan, x = identity(alone), torch.ones(TOKENS, HIDDEN, device=alone.device)
    for duplicate in (copy.copy, copy.deepcopy):
        assert torch.equal(alone.dispatch(x, duplicate(plan)).x, x)
    for name, mistake in {
        "timeout": lambda: setattr(alone, "timeout", None),
        "rank": lambda: alone.mask(None),
        "step": lambda: alone.recover(None),
        "num_experts": lambda: alone.local_experts(None),
    }.items():
        with pytest.raises(InvalidArgument, match=f"{name} is None"):
            mistake()
    with pytest.raises(tokenferry.OutOfMemory):
        alone.dispatch(torch.ones(TOKENS, 1 << 18, device=alone.device), identity(alone, capacity=2**30 - 1))
    assert torch.equal(alone.dispatch(x, plan).x, x)


def handle_a_signal(process_group, device):
    for method, words in (("synchronize", "inside a call"), ("close", "interrupted")):
        group = Group(process_group, device=device)
        if group.rank == 0:
            before = signal.signal(signal.SIGALRM, lambda *_: getattr(group, method)())  # noqa: B023
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(tokenferry.Error, match=words):
                identity(group)
            signal.signal(signal.SIGALRM, before)
        host_barrier(process_group)
        if group.rank == 1:
            with pytest.raises(PeerError, match="interrupted"):
                identity(group)
    with pytest.raises(PeerLost if group.rank == 1 else InvalidArgument, match="closed"):
        identity(group)


def test_a_signal_handler_may_close_the_group_while_a_call_waits(processes):
    processes(2, handle_a_signal)


def die_with_a_child(process_group, device):
    group = Group(process_group, device=device)
    identity(group)
    host_barrier(process_group)
    if group.rank == 1:
        if os.fork() == 0:
            time.sleep(4)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(PeerLost, match="rank 1"):
        identity(group)
    return time.monotonic() - start


def test_a_forked_child_does_not_hide_its_ranks_death(on_nodes):
    assert on_nodes(2, die_with_a_child, may_die=[1])[0] < 2


def fail_to_join(process_group, device):
    culprit = process_group.rank() == 1
    for mistake in ({"device": "meta"}, {"device": "nowhere"}, {"timeout": "soon"}):
        with pytest.raises(InvalidArgument if culprit else PeerError, match=None if culprit else "rank 1"):
            Group(process_group, **{"device": device, **(mistake if culprit else {})})
    if device.type == "cuda":
        return  # Its driver does not recover from a want of descriptors.
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    for spare in range(4):
        free = [os.dup(0) for _ in range(spare + 1)]
        for descriptor in free:
            os.close(descriptor)
        if culprit:
            resource.setrlimit(resource.RLIMIT_NOFILE, (free[-1], limits[1]))
        try:
            with pytest.raises(tokenferry.Error, match=None if culprit else "rank 1") as caught:
                Group(process_group, device=device, timeout=2)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert not isinstance(caught.value, tokenferry.Timeout)
        # A rank that cannot read which machine it is on must not pass for another machine's.
        assert spare > 0 or "boot_id: Too many open files" in str(caught.value)
        del caught


def test_a_rank_that_cannot_join_is_named_at_once(processes):
    processes(2, fail_to_join, timeout=50)


EXIT_DURING_A_CALL = """
import sys, threading, time, tokenferry

def wait(rank):
    group = tokenferry.Group(rank, timeout=0.01 if rank.rank() else 100)
    joined.wait()
    while rank.rank() != 2:
        try:
            group.barrier()
            group.synchronize()
        except tokenferry.Error:
            pass
    time.sleep(100)

joined = threading.Barrier(4)
for rank in tokenferry.ThreadRank.create(3):
    threading.Thread(target=wait, args=(rank,), daemon=True).start()
joined.wait()
time.sleep(0.2)
"""


def test_a_process_exits_cleanly_while_daemon_threads_wait_in_calls(device):
    done = subprocess.run(
        [sys.executable, "-c", EXIT_DURING_A_CALL], capture_output=True, timeout=200, check=False
    )
    assert done.returncode == 0, done.stderr
