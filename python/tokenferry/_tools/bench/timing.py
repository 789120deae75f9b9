"""Ways to repeat a call on all ranks and time it."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from ... import _torch_internals as internals
from .ranks import Ranks

Step = Callable[[], Any]

REPEATS = 7
_EAGER_BATCH_SECONDS = 0.04
_MOST_CALLS = 400
# A launch blocks when its stream's queue is full, and the queued calls wait for peers whose graphs the same
# thread has yet to launch. 1600 nodes have done that, and the longest step has 10.
_MOST_LONG_STEPS = 100
_LAUNCH_SECONDS = 1e-3  # More than the host takes to launch a graph.
_QUEUED_CALLS = 100
_STALLED_CALLS = 5
_CYCLES_PER_SECOND = 2e9


def calls_per_batch(tokens: int, few_kernels: bool = False) -> int:
    """`few_kernels` says that each call has at most three."""
    return 20 if tokens > 512 else _MOST_CALLS if few_kernels else _MOST_LONG_STEPS


def stall(device: torch.device, seconds: float) -> None:
    """Hold up this rank's next call: on a GPU in its stream, while the host goes on."""
    if device.type == "cuda":
        internals.spin(int(seconds * _CYCLES_PER_SECOND))
    else:
        time.sleep(seconds)


class EagerTimer:
    """Each rank makes its calls one after the other, as many as fill a short batch.

    Args:
        step: Makes one call and returns its outputs.
        check: Raises what the device has recorded; called when the stream is idle.
    """

    def __init__(self, ranks: Ranks, step: Step, check: Callable[[], None]) -> None:
        self._ranks = ranks
        self._step = step
        self._check = check

    def run(self) -> Any:
        """Return the outputs of one finished call."""
        outputs = self._ranks.phase(self._step)
        self._ranks.phase(self._check)
        return outputs

    def microseconds(self) -> float:
        """Return the wall clock time per call until all ranks have finished."""
        seconds = self._median(lambda: self._batch(1), repeats=3)
        calls = max(1, min(_MOST_CALLS, int(_EAGER_BATCH_SECONDS / seconds)))
        return self._median(lambda: self._batch(calls)) / calls * 1e6

    def close(self) -> None:
        """Nothing is held here."""

    def _batch(self, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            self._step()
        self._ranks.synchronize()
        return time.perf_counter() - start

    def _median(self, batch: Callable[[], float], repeats: int = REPEATS) -> float:
        # The first batch lines the ranks up, more closely than a barrier on the host does.
        mine = self._ranks.phase(lambda: [batch() for _ in range(1 + repeats)][1:])
        self._ranks.phase(self._check)
        return statistics.median(map(max, zip(*self._ranks.gather(mine), strict=True)))


class HostTimer(EagerTimer):
    """The time that the host takes to queue a call, for a group of one rank."""

    def microseconds(self) -> float:
        return self._median(self._queue) / _QUEUED_CALLS * 1e6

    def _queue(self) -> float:
        self._ranks.synchronize()
        start = time.perf_counter()
        for _ in range(_QUEUED_CALLS):
            self._step()
        return time.perf_counter() - start


class ColdCpuTimer(EagerTimer):
    """Times single calls on the CPU, each after a `read` whose time varies too much to be subtracted."""

    def __init__(self, ranks: Ranks, step: Step, check: Callable[[], None], read: Step) -> None:
        super().__init__(ranks, step, check)
        self._read = read

    def microseconds(self) -> float:
        return self._median(self._after_read) * 1e6

    def _after_read(self) -> float:
        self._read()
        return self._batch(1)


class QueuedTimer(EagerTimer):
    """The device's time for eager calls. Thread ranks take turns on the host, which would set the pace, so
    their calls are all queued behind one stall.
    """

    def microseconds(self) -> float:
        ranks = self._ranks
        if not (ranks.on_gpu and ranks.are_threads):
            return super().microseconds()
        host_seconds = max(ranks.gather(ranks.phase(lambda: self._batch(_STALLED_CALLS))))
        ranks.phase(lambda: stall(ranks.device, 0))
        return self._median(lambda: self._behind_stall(2 * host_seconds), repeats=3) / _STALLED_CALLS * 1e6

    def _behind_stall(self, seconds: float) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if self._ranks.rank == 0:
            stall(self._ranks.device, seconds)
            start.record()
        start = self._ranks.gather(start)[0]
        start.wait()
        for _ in range(_STALLED_CALLS):
            self._step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


class GraphTimer(EagerTimer):
    """Each rank replays a CUDA graph of back-to-back calls on the same buffers.

    Capturing loads the kernels and allocates the memory, so a replay has nothing left to do that
    could wait on a spinning peer.

    A batch is one launch: with another queued behind it, every fence took a microsecond longer.
    """

    def __init__(self, ranks: Ranks, step: Step, check: Callable[[], None], calls: int) -> None:
        super().__init__(ranks, step, check)
        self._calls = calls
        self._graph, self._outputs = ranks.phase(self._capture, in_turn=True)

    def run(self) -> Any:
        self._ranks.phase(self._graph.replay)
        self._ranks.phase(self._check)
        return self._outputs

    def microseconds(self) -> float:
        replays = [(torch.cuda.current_stream(), self._graph)]
        if self._ranks.are_threads:
            # One thread launches for all, so that no rank starts late for want of the GIL.
            everyone = self._ranks.gather(replays[0])
            replays = everyone if self._ranks.rank == 0 else []
        return self._median(lambda: _replay(replays)) / self._calls * 1e6

    def close(self) -> None:
        self._ranks.phase(self._release, in_turn=True)

    def _release(self) -> None:
        del self._graph, self._outputs

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Any]:
        # Not torch.cuda.graph, which synchronises the device and empties the cache each time.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for _ in range(self._calls - 1):
                self._step()
            outputs = self._step()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
        return graph, outputs


def _replay(replays: list[tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]]) -> float:
    """Return the device's time. Graphs queue behind a stall, or the launching thread would set the pace."""
    if not replays:  # Events here would fall among the graph that another thread launches on this stream.
        return 0.0
    own_stream = torch.cuda.current_stream()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stall(own_stream.device, _LAUNCH_SECONDS * len(replays))
    start.record()
    try:
        for stream, _ in replays:
            stream.wait_event(start)
        for stream, graph in replays:
            torch.cuda.set_stream(stream)
            graph.replay()
    finally:
        torch.cuda.set_stream(own_stream)
    for stream, _ in replays:
        own_stream.wait_stream(stream)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def copy_ceiling_gbps(ranks: Ranks) -> float:
    """Return the GB/s, read plus written, at which one device copies far more than its caches hold.

    One rank can saturate a GPU. On the CPU all ranks copy at once.
    """
    if ranks.on_gpu:
        words, copiers = (2**28 if ranks.rank == 0 else 0), 1.0
    else:
        words, copiers = 2**26 * ranks.devices // ranks.size, ranks.size / ranks.devices
    source, target = ranks.phase(lambda: torch.ones(2, words, dtype=torch.int32, device=ranks.device))
    # The library's memcpy and an elementwise kernel; which is faster depends on the device.
    copies = (lambda: target.copy_(source), lambda: torch.bitwise_not(source, out=target))
    fastest = min(EagerTimer(ranks, copy, lambda: None).microseconds() for copy in copies)
    return 2 * ranks.gather(source.nbytes)[0] * copiers / fastest / 1e3
