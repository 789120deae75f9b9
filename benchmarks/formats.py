"""Time each format of dispatch and combine against the copy ceiling, on the bytes that it reads and writes.

    python benchmarks/formats.py --tokens 4096 128

Every output is first turned back into values and compared with its source, within the format's rounding.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tokenferry import InvalidArgument, Routing
from tokenferry._tools.bench.job import Job, choose_device, choose_ranks, make_job
from tokenferry._tools.bench.paths import EnginePath, Settings
from tokenferry._tools.bench.ranks import Ranks, WrongResult, prepare_cuda, run_on_ranks
from tokenferry._tools.bench.reference import Reference, poison
from tokenferry._tools.bench.run import device_name
from tokenferry._tools.bench.timing import EagerTimer, GraphTimer, calls_per_batch, copy_ceiling_gbps
from tokenferry._tools.bench.workload import LAYOUTS
from tokenferry.cli import _count

Tensor = torch.Tensor

DISPATCHES: dict[str, dict[str, Any]] = {
    "fp8": {"cast": "fp8"},
    "fp8, column-major": {"cast": "fp8", "column_major_scales": True},
    "mxfp8": {"cast": "mxfp8"},
    "mxfp8, swizzled": {"cast": "mxfp8", "swizzled_scales": True},
    "nvfp4": {"cast": "nvfp4"},
    "nvfp4, swizzled": {"cast": "nvfp4", "swizzled_scales": True},
    "nvfp4 of the caller": {},
}
COMBINES = {"bf16": None, "fp8": "fp8", "nvfp4": "nvfp4", "nvfp4, given scales": "nvfp4"}
# Bytes per channel with the scales, and the most relative error of a row.
WIRE = {
    None: (2, 0.01),
    "fp8": (1 + 1 / 32, 0.04),
    "mxfp8": (1 + 1 / 32, 0.04),
    "nvfp4": (1 / 2 + 1 / 16, 0.16),
}
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
CHECKED_ROWS = 512


def values_of(codes: Tensor, scales: Tensor) -> Tensor:
    if codes.dtype == torch.uint8:
        table = torch.tensor([*E2M1, *(-value for value in E2M1)], device=codes.device)
        codes = table[torch.stack([codes % 16, codes // 16], -1).flatten(1).long()]
    factors = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    return codes.float() * factors.repeat_interleave(codes.shape[1] // scales.shape[1], 1)


def unswizzle(scales: Tensor) -> Tensor:
    tiles = scales.view(torch.uint8).view(len(scales) // 128, -1, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(scales.shape).view(scales.dtype)


def require_close(actual: Tensor, expected: Tensor, cast: str | None) -> None:
    if not ((actual - expected).norm(dim=1) <= WIRE[cast][1] * expected.norm(dim=1)).all():
        raise WrongResult("a row is further from its source than its format allows")


class Formats:
    """One rank's calls in one layout. Each returns its microseconds and the bytes that all ranks move."""

    def __init__(self, path: EnginePath, layout: Any) -> None:
        self.ranks, self.engine, self.reference = path.ranks, path.engine, path.reference
        self.workload = workload = path.workload
        self.layout, self.tokens = layout, path.reference.placements[layout].tokens
        traffic = workload.choice_traffic if layout == "by_expert" else workload.traffic
        self.rows, capacity = int(traffic.sum()), int(traffic.sum(0).max())
        self.routing = Routing(
            path.reference.ids, workload.experts, layout=layout, capacity=capacity, max_tokens=workload.tokens
        )

    def dispatch(self, options: dict[str, Any]) -> tuple[float, float]:
        workload, cast = self.workload, options.get("cast", "nvfp4")
        x, source_bytes = self.reference.x, 2.0
        if not options:
            x, scales = self.ranks.phase(lambda: self._pack(self.reference.x))
            options, source_bytes = {"scales": scales}, WIRE[cast][0]

        def step() -> tuple[Tensor, Tensor | None]:
            got = self.engine.dispatch(x, self.routing, weights=self.reference.weights, **options)
            return got.x, got.scales

        def check(outputs: tuple[Tensor, Tensor]) -> None:
            picked = slice(0, len(self.tokens), len(self.tokens) // CHECKED_ROWS + 1)
            scales = unswizzle(outputs[1]) if options.get("swizzled_scales") else outputs[1]
            expected = self.reference._rows(self.tokens[picked])
            expected = expected.float() if "cast" in options else values_of(*self._pack(expected))
            require_close(values_of(outputs[0][picked], scales[picked]), expected, cast)

        rows = self.rows
        if self.layout == "by_expert" and workload.tokens * workload.hidden * WIRE[cast][0] > 2 << 20:
            shared = (workload.choices > 1).sum(1)  # The second stage reads these again.
            rows += int(shared.sum() - shared.trace())
        return self._time(step, check), workload.hidden * (
            rows * WIRE[cast][0] + len(workload.ids) * source_bytes
        )

    def combine(self, cast: Any, given_scales: bool) -> tuple[float, float]:
        phase, reference, workload = self.ranks.phase, self.reference, self.workload
        with self._timer(lambda: self.engine.dispatch(reference.x, self.routing, origins=True), 1) as timer:
            got = timer.run()
        scales = (
            phase(lambda: torch.full(got.x.shape[:1], 2688.0, device=got.x.device)) if given_scales else None
        )

        def step() -> Tensor:
            return self.engine.combine(got.x, got.plan, cast=cast, global_scales=scales, partial_sums=False).x

        def check(sums: Tensor) -> None:
            choices = reference.tensor(workload.choices[reference.rank])
            terms = (choices if self.layout == "by_expert" else choices > 0).sum(1, keepdim=True)
            require_close(sums.float(), reference.x.float() * terms, cast)

        row_bytes = 2 + (2 * WIRE[cast][0] if cast else 0)  # A cast row is written, and read again.
        return self._time(step, check), workload.hidden * (self.rows * row_bytes + 2 * len(workload.ids))

    @staticmethod
    def _pack(x: Tensor) -> tuple[Tensor, Tensor]:
        """Any bytes serve, so these are some of the row's own, with positive scales."""
        raw = x.view(torch.uint8)
        scales = (raw[:, : x.shape[1] // 16] % 64 + 8).view(torch.float8_e4m3fn)
        return raw[:, : x.shape[1] // 2].contiguous(), scales

    def _timer(self, step: Callable[[], Any], calls: int) -> contextlib.closing[EagerTimer]:
        arguments = self.ranks, step, self.engine.check
        return contextlib.closing(
            GraphTimer(*arguments, calls) if self.ranks.on_gpu else EagerTimer(*arguments)
        )

    def _time(self, step: Callable[[], Any], check: Callable[[Any], None]) -> float:
        with self._timer(step, calls_per_batch(self.workload.tokens, few_kernels=True) // 4) as timer:
            self.ranks.phase(partial(poison, timer.run()))
            self.ranks.phase(partial(check, timer.run()))
            return timer.microseconds()


def run(ranks: Ranks, job: Job, options: argparse.Namespace) -> None:
    def show(line: str) -> None:
        if ranks.rank == 0:
            print(line, flush=True)

    gbps = copy_ceiling_gbps(ranks)
    show(f"{ranks.size} ranks on {device_name(ranks.device)}; copy ceiling {gbps:.0f} GB/s")
    show("tokens  layout     call      format                     us  of ceiling")
    settings = Settings(job.settings.sms, engine_options={"tuning": options.tuning})
    for workload in job.workloads:
        reference = ranks.phase(partial(Reference, workload, ranks.rank, ranks.device))
        path = ranks.phase(partial(EnginePath, ranks, reference, settings))
        for layout in job.layouts:
            formats = Formats(path, layout)
            rows = [("dispatch", name, partial(formats.dispatch, each)) for name, each in DISPATCHES.items()]
            rows += [
                ("combine", name, partial(formats.combine, cast, "given" in name))
                for name, cast in COMBINES.items()
            ]
            for call, name, measure in rows:
                if options.only in f"{call} {name}":
                    us, moved = measure()
                    share = moved / us / gbps / 1e3
                    show(f"{workload.tokens:6}  {layout:9}  {call:8}  {name:20} {us:8.1f} {share:11.0%}")
        ranks.phase(path.close)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=("cuda", "cpu"))
    parser.add_argument("--ranks", type=_count)
    parser.add_argument("--tokens", type=_count, nargs="+")
    parser.add_argument("--hidden", type=_count, help="a multiple of 128")
    parser.add_argument("--layout", choices=LAYOUTS)
    parser.add_argument(
        "--only", default="", help="rows whose call and format contain this, such as 'dispatch nvfp4'"
    )
    parser.add_argument("--tuning", type=json.loads, default={}, help="thresholds, as a JSON object")
    options = parser.parse_args()
    if (options.hidden or 0) % 128:
        parser.error(f"--hidden is {options.hidden}; expected a multiple of 128")
    prepare_cuda("engine", eager=False)
    try:
        device_type = choose_device(options.device)
        ranks = choose_ranks(options.ranks, device_type)
        job = make_job(
            device_type, ranks, tokens=options.tokens, hidden=options.hidden, layout=options.layout
        )
    except InvalidArgument as error:
        parser.error(str(error))
    run_on_ranks(run, ranks, device_type, True, job, options)
    return 0


if __name__ == "__main__":
    sys.exit(main())
