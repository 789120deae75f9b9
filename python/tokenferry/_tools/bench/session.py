"""Checks and times the cases of one path."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from .baseline import BaselinePath
from .experts import Experts
from .paths import EnginePath, Path, Settings
from .ranks import PhaseFailed, Ranks
from .reference import Received, Reference, poison
from .timing import EagerTimer, GraphTimer, HostTimer, Step, calls_per_graph
from .workload import Case

Tensor = torch.Tensor

_MOST_LAYOUTS_FROM_ONE_THREAD = 20


@dataclass(frozen=True)
class Measurement:
    """`crossed_bytes` and `network_bytes` are known only where the engine is called directly."""

    us: float | None = None
    crossed_bytes: int | None = None
    # Whether the rows that peers touch were in the arena on every rank.
    in_arena: bool | None = None
    error: str | None = None
    network_bytes: int | None = None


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
        self._graphs = uses_graphs(ranks, settings)
        self._calls = calls_per_graph(reference.workload.tokens)
        if kind is BaselinePath:
            self._graphs &= ranks.are_threads
            # Each of its calls is dozens of kernels.
            self._calls = max(4, self._calls // 20)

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
        operands = self._combine_operands(case) if case.op == "combine" else ()
        crossed_bytes = network_bytes = None
        if isinstance(path, EnginePath) and case.op != "round_trip":
            counter = phase(lambda: torch.zeros(1, dtype=torch.int64, device=self._ranks.device))
            sent_before = phase(lambda: path.engine.native.network_bytes)
            self._once(phase(lambda: self._step(case, operands, counter)))
            network_bytes = sum(self._ranks.gather(path.engine.native.network_bytes - sent_before))
            crossed_bytes = sum(self._ranks.gather(phase(lambda: int(counter))))

        step = phase(lambda: self._step(case, operands))
        # Counting a layout adds three nodes to each call, which makes 1600 for a small batch.
        long = case.mode == "with_layout" and self._calls > _MOST_LAYOUTS_FROM_ONE_THREAD
        with self._timer(step, self._calls, host_only, long) as timer:
            phase(partial(poison, timer.run()))
            in_arena = phase(partial(self._check, case, operands, timer.run()))
            everywhere = all(self._ranks.gather(in_arena))
            return Measurement(timer.microseconds(), crossed_bytes, everywhere, network_bytes=network_bytes)

    def _step(self, case: Case, operands: tuple[Any, ...], *counter: Tensor) -> Step:
        path = self.path
        if case.op == "dispatch":
            return path.dispatcher(case, *counter)
        combine = path.combiner(case, *counter)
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
        if case.op == "dispatch":
            self._reference.check_dispatch(case, outputs, path.low_latency)
            operands = outputs
        else:
            self._reference.check_combine(case, outputs, weighted=path.low_latency)
        if path.engine is None or not operands:
            return False
        return operands[0].numel() == 0 or path.engine.in_arena(operands[0])

    def _combine_operands(self, case: Case) -> tuple[Tensor, Any]:
        received = self._dispatch_for(case)
        shape, handle = received.x.shape, received.handle
        del received
        outputs = self._ranks.phase(lambda: self._empty(case, shape))
        self._ranks.phase(lambda: self._reference.fill_expert_outputs(case.layout, outputs))
        return outputs, handle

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
        self, step: Step, calls: int, host_only: bool = False, long: bool = False
    ) -> Iterator[EagerTimer]:
        timer: EagerTimer
        if host_only:
            timer = HostTimer(self._ranks, step, self.path.check)
        elif self._graphs:
            timer = GraphTimer(self._ranks, step, self.path.check, calls, long)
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
