"""A long, seeded run of mixed calls on one group: no wrong bit, no hang, flat memory.

TOKENFERRY_SOAK_CALLS sets the number of dispatches and combines, and TOKENFERRY_SOAK_SEED the seed.

The run has stages. Each draws a few jobs, checks them against the reference, and then repeats their calls
in random order. The host reads results only between barriers, when no peer's kernel spins.
"""

import ctypes
import functools
import gc
import os
import random

import pytest
import torch
from engine_calls import Combine, Dispatch, explained
from engine_cases import KIB, MIB, Case, host_barrier, run_engines, stall
from test_engine_properties import draw_case, draw_combine, draw_dispatch

CALLS = int(os.environ.get("TOKENFERRY_SOAK_CALLS", "2000"))
SEED = os.environ.get("TOKENFERRY_SOAK_SEED", "0")
RANKS, JOBS, BURST = 3, 6, 50
WAYS = ("default", "many_rounds")
ARENA_BYTES = 32 * MIB
LAST_EPOCH = 2**36 - 1
OUTPUTS = ("x", "scales", "ids", "weights", "_aux_weights", "_sources", "values")


def snapshot(result):
    """Copy the bytes of all outputs. Rows that no call writes keep their poison, so they repeat too."""
    tensors = [tensor for name in OUTPUTS if (tensor := getattr(result, name, None)) is not None]
    parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors if tensor.numel() > 1]
    parts += [tensor.as_strided((1,), (1,)).view(torch.uint8) for tensor in tensors if tensor.numel() == 1]
    return torch.cat(parts) if parts else result.x.new_empty(0, dtype=torch.uint8)


class Job:
    """A dispatch and a combine, their verified results, and the plan if one is held."""

    def __init__(self, engine, shared, own):
        self.mailbox = shared.random() < 0.35
        case = draw_case(shared, engine.size, needs_bound=self.mailbox)
        fixed = {"mailbox": self.mailbox, "asynchronous": False, "out": None}
        self.dispatch = Dispatch(engine, case, **draw_dispatch(shared, own) | fixed)
        self.combine = Combine(engine, case, **draw_combine(shared, own, case) | fixed)
        host_barrier(engine.process_group)
        self.plan = self.dispatch.start().result.plan
        self.combine.start(self.plan)
        engine.synchronize()
        host_barrier(engine.process_group)
        self.expected = {call: snapshot(call.finish()) for call in (self.dispatch, self.combine)}
        self.dispatch.result = self.combine.result = None
        host_barrier(engine.process_group)


class Soak:
    """One rank's part. `shared` draws what ranks must agree on, and `own` the rest."""

    def __init__(self, engine, seed):
        self.engine = engine
        self.shared, self.own = random.Random(seed), random.Random(f"{seed} {engine.rank}")
        self.ballast, self.in_flight, self.finished = [], [], []
        self.calls = self.staged_for_want_of_room = 0

    def run_stage(self, calls):
        jobs = [Job(self.engine, self.shared, self.own) for _ in range(JOBS)]
        for made in range(0, calls, BURST):
            for _ in range(min(BURST, calls - made)):
                self.disturb()
                self.call(self.shared.choice(jobs))
            while self.in_flight:
                self.receive()
            self.verify()
        self.ballast.clear()

    def disturb(self):
        draw = self.own.random()
        if draw < 0.01:
            stall(self.engine.device, self.own.uniform(0.0001, 0.003))
        elif draw < 0.015 and not self.ballast:
            for size in (8 * MIB, MIB, 64 * KIB, 4 * KIB):
                for _ in range(16):
                    self.ballast.append(self.engine.empty((size,), torch.uint8))
                    if not self.engine.in_arena(self.ballast[-1]):
                        break
        elif draw < 0.03:
            self.ballast.clear()

    def call(self, job):
        step = "plan" if job.plan is None else self.shared.choice(["plan", "reuse", "combine", "combine"])
        call = job.combine if step == "combine" else job.dispatch
        method = self.engine.combine if step == "combine" else self.engine.dispatch
        split = job.mailbox and self.own.random() < 0.6
        plan = call.routing if step == "plan" else job.plan
        result = method(plan=plan, split=split, **call.inputs, **call.options)
        self.calls += 1
        if step == "plan":
            job.plan = result.plan
        if self.shared.random() < 0.1:
            job.plan = None  # While the call is queued or in flight.
        if step != "combine" and not job.mailbox and call.options["arena_outputs"]:
            self.staged_for_want_of_room += not self.engine.in_arena(result.x)
        self.in_flight.append((self.calls, call, job.expected[call], result))
        while len(self.in_flight) > self.own.choice([0, 1, 2]):
            self.receive()

    def receive(self):
        number, call, expected, result = self.in_flight.pop(self.own.randrange(len(self.in_flight)))
        if result.receive is not None:
            result.receive()
        self.finished.append((number, call, expected, snapshot(result)))

    def verify(self):
        self.engine.synchronize()
        host_barrier(self.engine.process_group)
        _, _, expected, actual = zip(*self.finished, strict=True)
        if not torch.equal(torch.cat(expected), torch.cat(actual)):
            wrong = [
                (n, call.case, call.options) for n, call, *pair in self.finished if not torch.equal(*pair)
            ]
            pytest.fail(f"rank {self.engine.rank} got other bits than before in calls {wrong}")
        self.finished.clear()
        host_barrier(self.engine.process_group)


def heap_bytes():
    """Return what malloc has handed out. The resident size would also count what it keeps for reuse."""

    class Usage(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Usage
    counts = mallinfo2().counts
    mapped, in_heaps = counts[4], counts[7]
    return mapped + in_heaps


def memory_in_use(engine):
    """Return the bytes that the process holds on the heap and in GPU tensors, with all ranks at rest."""
    host_barrier(engine.process_group)
    held = None
    if engine.rank == 0:
        for cached in ("opaque", "activations", "cast", "weights", "addends"):
            getattr(Case, cached).cache_clear()
        gc.collect()
        held = heap_bytes(), torch.cuda.memory_allocated()
    return engine.process_group.all_gather_object(held)[0]


def soak(engine, seed, calls):
    engine.poison = True
    epoch = engine.state()[:8].view(torch.int64)
    epoch.fill_(LAST_EPOCH - calls // 2)
    engine.synchronize()
    host_barrier(engine.process_group)

    run, stages, memory = Soak(engine, seed), max(2, calls // 2000), []
    for stage in range(stages):
        with explained("seed", seed, "stage", stage):
            run.run_stage(-(-calls // stages))
        memory.append(memory_in_use(engine))

    assert 0 <= epoch.tolist()[0] - 2**32 < 3 * calls + 100 * stages, "the epoch did not wrap around"
    if not engine.on_gpu:  # On a GPU, PyTorch's pool keeps the arena's blocks.
        assert engine.in_arena(engine.empty((ARENA_BYTES,), torch.uint8)), "a block of the arena leaked"
    return run.calls, run.staged_for_want_of_room, memory


@pytest.mark.timeout(600 + CALLS // 50)
@pytest.mark.parametrize("way", WAYS)
def test_soak(threads, device, way):
    calls = CALLS // len(WAYS)
    results = run_engines(
        functools.partial(threads, timeout=None),
        RANKS,
        lambda engine: soak(engine, f"{SEED} {way}", calls),
        way,
        arena_bytes=ARENA_BYTES,
        mailbox_bytes=64 * MIB,
    )
    made, staged, memory = zip(*results, strict=True)
    heap, tensors = zip(*memory[0], strict=True)
    print(f"{made[0]} calls; {sum(staged)} met a full arena; heap from {heap[0]} to {heap[-1]} bytes")
    assert min(made) >= calls
    assert sum(staged) > 0 or device.type == "cuda"
    assert heap[-1] - heap[0] < (16 if device.type == "cuda" else 1) * MIB
    assert tensors[-1] - tensors[0] < 64 * KIB
