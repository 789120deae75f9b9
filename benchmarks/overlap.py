"""Time a dispatch and a GEMM alone and side by side, to see how much each slows the other.

    python benchmarks/overlap.py --sms 2 4

The ranks are threads that share one device with one stream of BF16 GEMMs, so the GEMM gives up the SMs of
all of them. cuBLAS is asked to leave those SMs free, alone too; `--no-carveout` lets it have them all.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from tokenferry import InvalidArgument
from tokenferry._tools.bench.job import Job, choose_device, choose_ranks, make_job
from tokenferry._tools.bench.paths import EnginePath
from tokenferry._tools.bench.ranks import Ranks, prepare_cuda, run_on_ranks
from tokenferry._tools.bench.reference import Reference, poison
from tokenferry._tools.bench.run import device_name
from tokenferry._tools.bench.timing import EagerTimer, GraphTimer, calls_per_batch
from tokenferry._tools.bench.workload import LAYOUTS, Case
from tokenferry.cli import _count

GEMMS_PER_BATCH = 10


class Gemms:
    """Back-to-back products `[rows, hidden] x [hidden, width]` on a stream of their own."""

    def __init__(self, device: torch.device, rows: int, hidden: int, width: int) -> None:
        self.flops = 2 * rows * hidden * width
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._left = torch.randn(rows, hidden, device=device).bfloat16()
        self._right = torch.randn(width, hidden, device=device).bfloat16().t()
        self._out = self._left.new_empty(rows, width)

    def leave_free(self, sms: int) -> None:
        """Only cuBLASLt takes a carveout. One batch loads the kernel while no rank waits."""
        if self._stream is not None:
            torch.backends.cuda.preferred_blas_library("cublaslt")
            torch._C._set_sm_carveout_experimental(sms or None)
        self._batch()

    def microseconds(self) -> float:
        return statistics.median(self._batch() for _ in range(25))

    @contextlib.contextmanager
    def running(self) -> Iterator[list[float]]:
        """Keep the device busy, and collect each batch's microseconds per GEMM."""
        times: list[float] = []
        done = threading.Event()

        def repeat() -> None:
            if self._stream is not None:
                torch.cuda.set_device(self._stream.device)  # A new thread has no context for cuBLAS.
            while not (done.is_set() and times):
                times.append(self._batch())

        thread = threading.Thread(target=repeat)
        thread.start()
        try:
            yield times
        finally:
            done.set()
            thread.join()

    def _batch(self) -> float:
        start = time.perf_counter()
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            for _ in range(GEMMS_PER_BATCH):
                torch.mm(self._left, self._right, out=self._out)
        if self._stream is not None:
            self._stream.synchronize()
        return (time.perf_counter() - start) / GEMMS_PER_BATCH * 1e6


def time_case(path: EnginePath, case: Case, gemms: Gemms | None) -> tuple[float, float, list[float]]:
    """Return a dispatch's time alone and beside the GEMMs, and theirs. Only one rank has `gemms`."""
    ranks = path.ranks
    step = ranks.phase(lambda: path.dispatcher(case))
    calls = calls_per_batch(path.workload.tokens)
    timer = (
        GraphTimer(ranks, step, path.check, calls) if ranks.on_gpu else EagerTimer(ranks, step, path.check)
    )
    alone = timer.microseconds()
    ranks.phase(partial(poison, timer.run()))
    with gemms.running() if gemms else contextlib.nullcontext([]) as times:
        beside = timer.microseconds()
        outputs = timer.run()
    ranks.phase(lambda: path.reference.check_dispatch(case, outputs, False))
    timer.close()
    return alone, beside, times


def run(ranks: Ranks, job: Job, options: argparse.Namespace) -> list[str]:
    workload = job.workloads[0]
    reference = ranks.phase(lambda: Reference(workload, ranks.rank, ranks.device))
    shape = (options.gemm_rows, workload.hidden, options.gemm_width)
    gemms = ranks.phase(lambda: Gemms(ranks.device, *shape) if ranks.rank == 0 else None)

    def gemm_alone(free_sms: int) -> float:
        if gemms is None:
            return 0.0
        gemms.leave_free(free_sms)
        return gemms.microseconds()

    whole = ranks.phase(partial(gemm_alone, 0))
    lines = [
        f"{ranks.size} ranks on {device_name(ranks.device)}; FP8 dispatch of {workload.tokens} tokens each",
        f"GEMM {shape} on the whole device: {whole:.0f} us, {gemms.flops / whole / 1e6:.0f} TFLOP/s"
        if gemms
        else "",
        "SMs per rank  layout     dispatch, us  beside  slowdown  GEMM, us  beside  slowdown",
    ]
    for sms in options.sms:
        path = ranks.phase(partial(EnginePath, ranks, reference, replace(job.settings, sms=sms)))
        if path.engine.stream is not None:  # It has the high priority of asynchronous calls.
            torch.cuda.set_stream(path.engine.stream)
        carved = ranks.phase(partial(gemm_alone, 0 if options.no_carveout else ranks.size * sms))
        for layout in LAYOUTS:
            alone, beside, times = time_case(path, Case(layout, "dispatch", "fp8"), gemms)
            if gemms:
                slowed = statistics.median(times)
                lines.append(
                    f"{sms:12}  {layout:9} {alone:13.0f} {beside:7.0f} {beside / alone:8.2f}x "
                    f"{carved:9.0f} {slowed:7.0f} {slowed / carved:8.2f}x"
                )
        ranks.phase(path.close)
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=("cuda", "cpu"))
    parser.add_argument("--ranks", type=_count)
    parser.add_argument("--sms", type=_count, nargs="+", default=[2, 4], help="budgets per rank")
    parser.add_argument("--tokens", type=_count, default=4096)
    parser.add_argument("--hidden", type=_count)
    parser.add_argument("--gemm-rows", type=_count, default=8192)
    parser.add_argument("--gemm-width", type=_count, default=4096)
    parser.add_argument("--no-carveout", action="store_true")
    options = parser.parse_args()
    prepare_cuda("engine", eager=False)
    try:
        device_type = choose_device(options.device)
        ranks = choose_ranks(options.ranks, device_type)
        job = make_job(device_type, ranks, tokens=[options.tokens], hidden=options.hidden)
    except InvalidArgument as error:
        parser.error(str(error))
    print(*run_on_ranks(run, ranks, device_type, True, job, options), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
