"""Kills, stops, splits and replaces ranks at random moments, and compares every result with a reference.

    python chaos.py --events 1000 --jobs 4 --seed 0

Ranks are forked from this process, so a run takes a fraction of a second. Layers with different data
alternate, so a rank that pairs with the wrong layer gets wrong numbers. The seed fixes the runs, but not
their timing. A split takes down the link between two network namespaces, which needs root.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import json
import mmap
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import torch

import tokenferry
from tokenferry._engine import Engine, _packaged_ucx
from tokenferry._rendezvous import Directory, Rendezvous

sys.path.append(str(Path(__file__).resolve().parents[1] / "network"))
import namespaces

KIB = 1 << 10
EXPERTS_PER_RANK, TOP_K, HIDDEN, LAYERS = 2, 2, 128, 2
HANG_SECONDS = 60
EVENTS = ("kills", "stops", "splits", "joins")
GENERAL = {"decode_tokens": 0, "eager_bytes": 0}
ROUNDS = {**GENERAL, "small_batch_bytes": 0, "bounce_bytes": 0, "round_bytes": 4 * KIB}


@dataclasses.dataclass(frozen=True)
class Way:
    tokens: int
    settings: dict = dataclasses.field(default_factory=dict)
    exact: bool = False
    split: bool = False
    nodes: bool = False
    shrinks: bool = False
    machines: bool = False


WAYS = {
    "decode": Way(6),
    "decode_in_place": Way(40, {"tuning": {"tagged_dispatch_bytes": 0, "tagged_arena_bytes": 0}}),
    "split": Way(6, split=True),
    "exact": Way(40, exact=True),
    "direct": Way(64, {"tuning": GENERAL}),
    "staged_rounds": Way(96, {"tuning": ROUNDS, "arena_bytes": 0}),
    "nodes_small": Way(6, nodes=True),
    "nodes_split": Way(6, split=True, nodes=True),
    "nodes_exact": Way(40, exact=True, nodes=True),
    "nodes_rounds": Way(300, {"tuning": {"round_bytes": 32 * KIB}}, nodes=True),
    "shrink": Way(6, shrinks=True),
    "shrink_split": Way(6, split=True, shrinks=True),
    "nodes_shrink": Way(6, split=True, nodes=True, shrinks=True),
    "machines": Way(6, machines=True),
    "machines_shrink": Way(6, split=True, shrinks=True, machines=True),
}


class ForkedRank:
    """Stands in for a process group."""

    def __init__(self, rank, inboxes):
        self.index, self.inboxes = rank, inboxes
        self.rounds, self.heard = 0, collections.defaultdict(dict)

    def rank(self):
        return self.index

    def size(self):
        return len(self.inboxes)

    def all_gather_object(self, value):
        self.rounds += 1
        for inbox in self.inboxes:
            inbox.put((self.rounds, self.index, value))
        while len(self.heard[self.rounds]) < self.size():
            number, rank, theirs = self.inboxes[self.index].get()
            self.heard[number][rank] = theirs
        return [self.heard[self.rounds][rank] for rank in range(self.size())]


class Layer:
    """All ranks' inputs to one layer of one step. They are small integers, so every sum is exact."""

    def __init__(self, number, ranks, tokens):
        draw = np.random.default_rng(number)
        self.number, self.experts = number, ranks * EXPERTS_PER_RANK
        self.ids = draw.random((ranks, tokens, self.experts)).argsort(-1)[..., :TOP_K].copy()
        self.x = draw.integers(1, 100, (ranks, tokens, HIDDEN)).astype(np.float32)

    def gain(self, experts):
        return (1 + experts + self.number % 97).astype(np.float32)

    def received(self, rank, masked):
        """Return a rank's rows, and the expert of each."""
        sources = [source for source in range(len(self.x)) if source not in masked]
        ids, x = self.ids[sources].reshape(-1, TOP_K), self.x[sources].reshape(-1, HIDDEN)
        own = np.arange(EXPERTS_PER_RANK) + rank * EXPERTS_PER_RANK
        experts, tokens = (ids == own[:, None, None]).any(-1).nonzero()
        return x[tokens], own[experts]

    def sums(self, rank, masked):
        ids = self.ids[rank]
        kept = ~np.isin(ids // EXPERTS_PER_RANK, masked)
        return self.x[rank] * (self.gain(ids) * kept).sum(-1, keepdims=True)


class Rank:
    """Makes calls for ever. One that `repeats` tries the failed call again before it turns to `recover`."""

    def __init__(self, run, process_group):
        self.run, self.way, self.rank = run, WAYS[run.way], process_group.rank()
        self.own = random.Random(f"{run.seed} {self.rank}")
        self.how = {"split": self.way.split, "mailbox": self.way.shrinks}
        if self.way.nodes:
            os.environ["TOKENFERRY_RANKS_PER_NODE"] = str(run.ranks_per_node)
        sizes = {"staging_bytes": 768 * KIB, "mailbox_bytes": 512 * KIB}
        build = functools.partial(
            Engine, device=run.device, mask_on_timeout=self.way.shrinks, **sizes, **self.way.settings
        )
        self.rendezvous = None
        if run.elastic:
            directory = Directory(torch.distributed.FileStore(f"{run.folder}/store", -1), run.seed)
            self.rendezvous = Rendezvous(
                directory, self.rank, run.ranks, range(run.ranks), None, build, HANG_SECONDS
            )
        self.engine = self.rendezvous.engine if run.elastic else build(process_group)
        self.engine.poison = True
        self.engine.native.timeout = (
            100.0 if self.rendezvous is None or self.rendezvous.member else run.timeout
        )
        self.masked, self.unchecked = [], []

    def log(self, event, **details):
        line = json.dumps({"rank": self.rank, "process": os.getpid(), "event": event, **details})
        os.write(self.run.log.fileno(), f"{line}\n".encode())

    def serve(self):
        calls, call, failures = 2 * LAYERS, 0, 0
        try:
            if self.rendezvous is not None and not self.rendezvous.member:
                self.masked, step = self.rendezvous.join(HANG_SECONDS)
                call = step * calls
        except tokenferry.Masked:
            return self.log("masked")
        while True:
            try:
                try:
                    if call % calls == 0 and self.should_regroup():
                        raise tokenferry.OutOfStep("a slot is to be freed or filled")
                    self.combine() if call % 2 else self.dispatch(call // 2)
                    if not self.engine.on_gpu or self.way.shrinks or (call + 1) % calls == 0:
                        self.verify()
                    call, failures = call + 1, 0
                    if call % calls == 0:
                        self.run.masks[self.rank] = sum(1 << rank for rank in self.masked)
                        self.run.steps[self.rank] += 1
                        self.engine.native.timeout = self.run.timeout
                except tokenferry.Error as error:
                    failures += 1
                    self.unchecked.clear()
                    self.log("error", kind=type(error).__name__, text=str(error))
                    if self.run.repeats and failures < 4 and not isinstance(error, tokenferry.OutOfStep):
                        if isinstance(error, tokenferry.PeerLost):
                            self.engine.call_local("mask_rank", error.rank)
                        # A GPU does not say which of the queued calls failed.
                        call -= call % calls if self.engine.on_gpu else 0
                    else:
                        lost, step = self.engine.recover(call // calls)
                        self.log("recovered", lost=lost, step=step)
                        call, failures = step * calls, 0
                    self.masked = self.engine.native.masked()
            except tokenferry.Masked:
                return self.log("masked")

    def should_regroup(self):
        """Only `recover` frees the slot of a rank that a call has masked."""
        native = self.engine.native
        return self.run.elastic and (
            native.joining() or not all(native.mask_of_members()[at] for at in self.masked)
        )

    def finish(self, result):
        """Make a call's second half, and find out whom it has masked."""
        if self.way.split:
            result.receive()
        if self.way.shrinks:
            self.engine.synchronize()
            self.masked = self.engine.native.masked()
            if self.rank in self.masked:
                self.engine.check()
        return result

    def upload(self, array):
        return torch.from_numpy(array).to(self.engine.device)

    def dispatch(self, number):
        if self.own.random() < 0.02:
            time.sleep(self.own.uniform(0, 0.005))
        ranks, tokens = self.engine.size, self.way.tokens
        layer = Layer(number, ranks, tokens)
        routing = tokenferry.Routing(
            self.upload(layer.ids[self.rank]),
            layer.experts,
            layout="by_expert",
            capacity=None if self.way.exact else ranks * tokens * TOP_K,
            max_tokens=tokens,
        )
        got = self.finish(self.engine.dispatch(self.upload(layer.x[self.rank]), routing, **self.how))
        rows, experts = layer.received(self.rank, self.masked)
        self.unchecked.append(("dispatch", number, got.x[: len(rows)], rows))
        self.layer, self.got, self.gains = layer, got, self.upload(layer.gain(experts)[:, None])

    def combine(self):
        x, rows = self.got.x, len(self.gains)
        outputs = self.engine.empty(x.shape, x.dtype) if self.own.random() < 0.7 else torch.empty_like(x)
        torch.mul(x[:rows], self.gains, out=outputs[:rows])
        back = self.finish(self.engine.combine(outputs, self.got.plan, **self.how))
        self.unchecked.append(("combine", self.layer.number, back.x, self.layer.sums(self.rank, self.masked)))

    def verify(self):
        self.engine.synchronize()
        for call, number, actual, expected in self.unchecked:
            self.run.checked[self.rank] += 1
            if not np.array_equal(actual.cpu().numpy(), expected):
                self.log("wrong", call=call, layer=number, masked=self.masked)
        self.unchecked.clear()


class Run:
    """One group, from its start until its survivors have gone on after the last fault."""

    def __init__(self, seed, ways, device):
        self.seed, self.device, self.draw = seed, device, random.Random(seed)
        self.way, self.ranks = self.draw.choice(ways), self.draw.randint(3, 5)
        self.ranks_per_node, self.repeats = self.draw.randint(1, 2), self.draw.random() < 0.4
        self.timeout = 0.4 if device == "cpu" else 2.0
        self.elastic, self.on_machines = self.draw.random() < 0.5, WAYS[self.way].machines
        shared = np.frombuffer(mmap.mmap(-1, 24 * self.ranks), np.int64)
        self.steps, self.checked, self.masks = shared.reshape(3, -1)
        self.first_machine = self.draw.randint(1, self.ranks - 1)  # Its ranks.
        self.processes, self.started, self.killed, self.stopped = [], [], set(), set()
        self.counts = collections.Counter()

    def __call__(self):
        """Return what went wrong, or None."""
        inboxes = [multiprocessing.SimpleQueue() for _ in range(self.ranks)]
        with (
            tempfile.TemporaryDirectory() as self.folder,
            tempfile.TemporaryFile("a+") as self.log,
            namespaces.Machines() as self.machines,
        ):
            try:
                if self.on_machines:
                    self.machines.create()
                self.processes = [self.start(ForkedRank(rank, inboxes)) for rank in range(self.ranks)]
                went_on = self.await_progress() and self.disturb() and self.await_progress()
                events = self.events()
            finally:
                for process in self.started:
                    os.kill(process, signal.SIGKILL)
                for process in self.started:
                    os.waitpid(process, 0)
        self.counts.update(event.get("kind", event["event"]) for event in events)
        self.counts.update(runs=1, results=int(self.checked.sum()))
        problem = self.judge(events, went_on)
        story = "".join(f"\n  {event}" for event in events[:60])
        faults = f"elastic {self.elastic}, killed {self.killed}, stopped {self.stopped}"
        return problem and f"seed {self.seed!r} ({self.way}, {faults}): {problem}{story}"

    def start(self, process_group):
        self.started.append(os.fork() or self.be_rank(process_group))
        return self.started[-1]

    def be_rank(self, process_group):
        try:
            if self.on_machines:
                self.machines.enter(int(process_group.rank() >= self.first_machine))
            rank = Rank(self, process_group)
            rank.serve()
            signal.pause()
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def events(self):
        text = os.pread(self.log.fileno(), 1 << 24, 0).decode()
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def survivors(self, events):
        gone = {event["process"] for event in events if event["event"] == "masked"}
        masked = {rank for rank, process in enumerate(self.processes) if process in gone}
        return [rank for rank in range(self.ranks) if rank not in self.killed | masked]

    def await_progress(self):
        goal, deadline = self.steps + 3, time.monotonic() + HANG_SECONDS
        while any(self.steps[rank] < goal[rank] for rank in self.survivors(self.events())):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True

    def split(self):
        self.counts["splits"] += 1
        self.machines.cut()
        went_on = self.await_progress()
        self.machines.mend()
        return went_on

    def replace(self, rank):
        """Some newcomers die while they join."""
        for last in [False] * (self.draw.random() < 0.4) + [True]:
            os.kill(self.processes[rank], signal.SIGKILL)
            self.processes[rank] = self.start(ForkedRank(rank, [None] * self.ranks))
            self.counts["joins"] += 1
            time.sleep(0 if last else self.draw.uniform(0, 0.3))
        self.killed.discard(rank)
        return self.await_progress()

    def disturb(self):
        if self.on_machines and not self.split():
            return False
        if not self.on_machines and not self.strike():
            return False
        if not self.elastic or not self.await_progress():
            return not self.elastic
        survivors = self.survivors(self.events())
        return not survivors or all(self.replace(rank) for rank in range(self.ranks) if rank not in survivors)

    def strike(self):
        victims = self.draw.sample(range(self.ranks), self.draw.randint(1, self.ranks - 2))
        for victim in victims:
            time.sleep(self.draw.uniform(0, 0.01))
            fault, process = self.draw.random(), self.processes[victim]
            if fault < 0.25:
                # Around one timeout it is late, and well past two it has been masked.
                os.kill(process, signal.SIGSTOP)
                self.stopped.add(victim)
                self.counts["stops"] += 1
                time.sleep(self.timeout * self.draw.choice([0.1, 1, 2, 3]) * self.draw.uniform(0.9, 1.1))
            if fault < 0.2:
                os.kill(process, signal.SIGCONT)
            else:
                os.kill(process, signal.SIGKILL)
                self.killed.add(victim)
                self.counts["kills"] += 1
            # Otherwise the next fault strikes while the survivors recover.
            if self.draw.random() < 0.5 and not self.await_progress():
                return False
        return True

    def judge(self, events, went_on):
        if any(event["event"] == "wrong" for event in events):
            return "a result is wrong"
        if not went_on:
            return "a rank hangs or has crashed"
        survivors = self.survivors(events)
        if not survivors:
            return "no rank is left"
        if any(self.masks[rank] >> other & 1 for rank in survivors for other in survivors):
            return "two groups go on"
        self.counts["lost to a deadline alone"] += len(
            set(range(self.ranks)) - {*survivors, *self.killed, *self.stopped}
        )
        stories = [
            [
                (event["lost"], event["step"])
                for event in events
                if event["process"] == process and "lost" in event
            ]
            for rank, process in enumerate(self.started[: self.ranks])
            if rank in survivors and process in self.processes
        ]
        if any(
            told != story
            for one in stories
            for other in stories
            for told, story in zip(one, other, strict=False)
        ):
            return "the survivors disagree on a recovery"
        return None


def work(arguments, job, results):
    counts, problems, end = collections.Counter(), [], time.monotonic() + arguments.seconds
    with contextlib.closing(results):
        while time.monotonic() < end and not problems:
            if sum(counts[event] for event in EVENTS) * arguments.jobs >= arguments.events:
                break
            run = Run(f"{arguments.seed} {job} {counts['runs']}", arguments.ways, arguments.device)
            problems += filter(None, [run()])
            counts += run.counts
        results.send((counts, problems))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1000, help=", ".join(EVENTS))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no run after this")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ways", nargs="+", choices=WAYS, help="default: all that can run")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.empty(1, device="meta")  # Whatever loads lazily does so once, here.
    if "UCX_TLS" not in os.environ:
        os.environ.update(UCX_NET_DEVICES="lo", UCX_TLS="tcp")
    if os.environ["UCX_TLS"] == "tcp" and arguments.device == "cpu":
        # The system's may be UCX 1.13, which aborts a rank whose peer dies while they connect.
        os.environ.setdefault("TOKENFERRY_UCX_LIBRARY", _packaged_ucx())
    can_split = not namespaces.why_no_machines()
    arguments.ways = arguments.ways or [name for name, way in WAYS.items() if can_split or not way.machines]
    pipes, forks = [], multiprocessing.get_context("fork")
    for job in range(arguments.jobs):
        reader, writer = forks.Pipe(duplex=False)
        forks.Process(target=work, args=(arguments, job, writer)).start()
        writer.close()
        pipes.append(reader)
    counts, problems = zip(*(pipe.recv() for pipe in pipes), strict=True)
    print(json.dumps(sum(counts, collections.Counter()), sort_keys=True))
    sys.exit("\n".join(problem for found in problems for problem in found) or 0)


if __name__ == "__main__":
    main()
