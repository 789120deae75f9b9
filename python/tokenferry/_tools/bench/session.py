"""Checks and times the cases of one path."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from .baseline import BaselinePath
from .experts import Experts
from .paths import EnginePath, Path, Settings
from .ranks import PhaseFailed, Ranks
from .reference import Received, Reference, poison
from .steps import Microbatch, make_step, make_weights_read
from .timing import ColdCpuTimer, EagerTimer, GraphTimer, HostTimer, Step, calls_per_batch
from .workload import Case

Tensor = torch.Tensor


@dataclass(frozen=True)
class Measurement:
    """The counts are known only where the engine is called directly."""

    us: float | None = None
    crossed_bytes: int | None = None
    # Whether the rows that peers touch were in the arena on every rank.
    in_arena: bool | None = None
    error: str | None = None
    network_bytes: int | None = None
    moved_bytes: int | None = None
    network_messages: int | None = None
    network_rendezvous: int | None = None
    network_rounds: int | None = None
    remote_read_chain: int | None = None


def uses_graphs(ranks: Ranks, settings: Settings) -> bool:
    """Processes that share a GPU take turns at every wait, so a long graph would take minutes."""
    return ranks.on_gpu and not settings.eager and (ranks.are_threads or ranks.own_gpus)


class Session:
    """All ranks make the same calls on it. After a failure, the next case gets a fresh group."""

    def __init__(self, ranks: Ranks, kind: type[Path], reference: Reference, settings: Settings) -> None:
        self._ranks = ranks
        self._kind = kind
        self._reference = reference
        self._settings = settings
        self._opened: Path | None = None
        self._read_us: float | None = None
        self._graphs = uses_graphs(ranks, settings)
        if kind is BaselinePath:
            self._graphs &= ranks.are_threads

    @property
    def path(self) -> Path:
        if self._opened is None:
            self._opened = self._ranks.phase(lambda: self._kind(self._ranks, self._reference, self._settings))
        return self._opened

    def close(self) -> None:
        path, self._opened = self._opened, None
        try:
            if path is not None:
                self._ranks.phase(path.close)
            del path
            self._ranks.release_memory()
        except PhaseFailed as failure:
            self._ranks.say(f"could not close the group: {failure}")

    def measure(self, case: Case, *, host_only: bool = False) -> Measurement:
        """Check the outputs of the very calls that are timed, then time them."""
        try:
            measured = self._measure(case, host_only)
            # A graph's memory is reused by nothing else, and is not reclaimed during a capture.
            self._ranks.release_memory()
            return measured
        except PhaseFailed as failure:
            error = str(failure)
        self.close()
        return Measurement(error=error)

    def check_layer(self, case: Case, experts: Experts) -> float:
        """Dispatch, run the experts and combine; return the largest error against the dense layer."""
        phase, path = self._ranks.phase, self.path
        received = self._dispatch_for(case)
        phase(lambda: self._reference.check_dispatch(case, received, path.low_latency))
        outputs = phase(lambda: self._empty(case, received.x.shape))
        phase(lambda: experts.apply(case.layout, received.x, outputs, weigh=not path.low_latency))
        combined = self._once(phase(lambda: partial(path.combiner(case), outputs, received.handle)))
        return max(self._ranks.gather(phase(lambda: experts.check(combined))))

    def _measure(self, case: Case, host_only: bool) -> Measurement:
        phase, path = self._ranks.phase, self.path
        operands = self._operands(case)
        self._ranks.release_memory()  # That of the graph that made them.
        counted = Measurement()
        if isinstance(path, EnginePath) and case.op != "round_trip":
            counted = self._count(path, case, operands)

        step = phase(lambda: self._step(case, operands, (None, None)))
        read = phase(lambda: make_weights_read(self._ranks.device)) if case.mode == "cold" else None
        with self._timer(step, self._calls(case), host_only, read) as timer:
            phase(partial(poison, timer.run()))
            in_arena = phase(partial(self._check, case, operands, timer.run()))
            us = timer.microseconds()
        if read is not None and self._ranks.on_gpu:
            us -= self._time_of_read(read, self._calls(case))
        if case.op == "step":
            us /= len(operands)
        return replace(counted, us=us, in_arena=all(self._ranks.gather(in_arena)))

    def _calls(self, case: Case) -> int:
        calls = calls_per_batch(
            self._reference.workload.tokens, self._kind is EnginePath and case.mode is None
        )
        # Each of the baseline's calls is dozens of kernels.
        return max(4, calls // 5) if self._kind is BaselinePath else calls

    def _count(self, path: EnginePath, case: Case, operands: tuple[Any, ...]) -> Measurement:
        ranks, workload = self._ranks, self._reference.workload
        counters = ranks.phase(
            lambda: [torch.zeros(1, dtype=torch.int64, device=ranks.device) for _ in case.parts]
        )
        before = self._traffic(path)
        self._once(ranks.phase(lambda: self._step(case, operands, counters)))
        after = self._traffic(path)
        mine = ranks.phase(lambda: list(map(int, counters)))
        crossed = list(map(sum, zip(*ranks.gather(mine), strict=True)))
        moved = map(partial(workload.moved_bytes, casts=path.low_latency), case.parts, crossed)
        microbatches = len(operands) if case.op == "step" else 1

        def added(name: str) -> list[int]:
            return [late[name] - early[name] for early, late in zip(before, after, strict=True)]

        return Measurement(
            crossed_bytes=sum(crossed),
            moved_bytes=sum(moved),
            network_bytes=sum(added("network_bytes")) // microbatches,
            network_messages=sum(added("network_messages")) // microbatches,
            network_rendezvous=sum(added("network_rendezvous")) // microbatches,
            network_rounds=max(added("network_rounds")) // microbatches,
            remote_read_chain=None if ranks.on_gpu else max(late["remote_read_chain"] for late in after),
        )

    def _traffic(self, path: EnginePath) -> list[dict[str, Any]]:
        """Return every rank's totals, and its longest chain of reads since the last time."""
        return self._ranks.gather(self._ranks.phase(path.engine.native.traffic))

    def _time_of_read(self, read: Step, calls: int) -> float:
        if self._read_us is None:
            with self._timer(read, calls) as timer:
                self._read_us = timer.microseconds()
        return self._read_us

    def _step(self, case: Case, operands: tuple[Any, ...], counters: Sequence[Tensor | None]) -> Step:
        path = self.path
        if case.op == "step":
            return make_step(path, case, operands, counters)
        if case.op == "dispatch":
            return path.dispatcher(case, counters[0])
        combine = path.combiner(case, counters[0])
        if case.op == "combine":
            return partial(combine, *operands)
        dispatch = path.dispatcher(case)

        def round_trip() -> Tensor:
            received = dispatch()
            return combine(received.x, received.handle)

        return round_trip

    def _check(self, case: Case, operands: tuple[Any, ...], outputs: Any) -> bool:
        """Raise if `outputs` are wrong; return whether the rows that peers touch are in the arena."""
        path = self.path
        if case.op == "step":
            for microbatch, (received, sums) in zip(operands, outputs, strict=True):
                microbatch.reference.check_dispatch(case.parts[0], received, path.low_latency)
                microbatch.reference.check_combine(case.parts[1], sums, weighted=path.low_latency)
            operands = (operands[0].expert_outputs,)
        elif case.op == "dispatch":
            self._reference.check_dispatch(case, outputs, path.low_latency)
            operands = outputs
        else:
            self._reference.check_combine(case, outputs, weighted=path.low_latency)
        if path.engine is None or not operands:
            return False
        return operands[0].numel() == 0 or path.engine.in_arena(operands[0])

    def _operands(self, case: Case) -> tuple[Any, ...]:
        """Return a combine's input and handle, or a step's microbatches."""
        phase, references = self._ranks.phase, [self._reference]
        if case.op == "combine":
            received = self._dispatch_for(case)
        elif case.op == "step":
            received = self._once(phase(lambda: self.path.dispatcher(case.parts[0])))
        else:
            return ()
        shape, handle = received.x.shape, received.handle
        del received
        if case.op == "combine":
            return self._expert_outputs(case, shape, self._reference), handle
        if case.mode == "two_microbatches":
            references.append(phase(self._reference.negated))
        return tuple(Microbatch(each, self._expert_outputs(case, shape, each)) for each in references)

    def _expert_outputs(self, case: Case, shape: torch.Size, reference: Reference) -> Tensor:
        outputs = self._ranks.phase(lambda: self._empty(case, shape))
        self._ranks.phase(lambda: reference.fill_expert_outputs(case.layout, outputs))
        return outputs

    def _dispatch_for(self, combine: Case) -> Received:
        phase, path = self._ranks.phase, self.path
        case = replace(combine, op="dispatch", input=None)
        exact = phase(lambda: path.exact_dispatcher(case))
        if exact is not None:
            return EagerTimer(self._ranks, exact, path.check).run()
        return self._once(phase(lambda: path.dispatcher(case)))

    def _empty(self, case: Case, shape: torch.Size) -> Tensor:
        engine = self.path.engine
        if case.input == "arena" and engine is not None:
            return engine.empty(shape, torch.bfloat16)
        return torch.empty(shape, dtype=torch.bfloat16, device=self._ranks.device)

    def _once(self, step: Callable[[], Any]) -> Any:
        with self._timer(step, 1) as timer:
            return timer.run()

    @contextlib.contextmanager
    def _timer(
        self, step: Step, calls: int, host_only: bool = False, read: Step | None = None
    ) -> Iterator[EagerTimer]:
        timer: EagerTimer
        if read is not None and self._ranks.on_gpu:
            step = partial(_after, read, step)
        if host_only:
            timer = HostTimer(self._ranks, step, self.path.check)
        elif read is not None and not self._ranks.on_gpu:
            timer = ColdCpuTimer(self._ranks, step, self.path.check, read)
        elif self._graphs:
            timer = GraphTimer(self._ranks, step, self.path.check, calls)
        else:
            timer = EagerTimer(self._ranks, step, self.path.check)
        try:
            yield timer
        except PhaseFailed:
            # The first failure is the one to report.
            with contextlib.suppress(PhaseFailed):
                timer.close()
            raise
        timer.close()


def measure_cases(
    ranks: Ranks, kind: type[Path], reference: Reference, settings: Settings, cases: Sequence[Case]
) -> dict[Case, Measurement]:
    """Check and time the cases on a group of their own."""
    session = Session(ranks, kind, reference, settings)
    measured = {case: session.measure(case) for case in cases}
    session.close()
    return measured


def _after(first: Step, step: Step) -> Any:
    first()
    return step()
