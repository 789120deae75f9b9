"""Peak device memory of loops whose lengths change, beside `torch.empty` with expandable segments.

Exits with 1 if a peak is above 1.15 times that plus 512 MiB a rank, if under 90% of the outputs were written
in place, or if more than 512 MiB a rank stays after `torch.cuda.empty_cache()`. It reads the free memory of
the device, so nothing else may use the GPU meanwhile.
"""

from __future__ import annotations

import argparse
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import deep_ep
import tokenferry

Tensor = torch.Tensor
MIB, GIB = 1 << 20, 1 << 30
HIDDEN, TOP_K, EXPERTS, MOST_TOKENS, LAYERS = 7168, 8, 64, 4096, 16
PEAK_FACTOR, SLACK_BYTES, LEAST_IN_PLACE = 1.15, 512 * MIB, 0.9


@dataclass(frozen=True)
class Workload:
    """Each step dispatches `layers` times. The last `kept` outputs outlive the step."""

    lengths: str  # "rising", or drawn for each "step" or each "layer"
    layers: int = LAYERS
    kept: int = 0
    keeps_one_for_ever: bool = False
    weight_bytes: int = 0
    logit_bytes: int = 0

    def steps(self, count: int) -> Iterator[list[int]]:
        draw = random.Random(0)
        for step in range(count):
            if self.lengths == "rising":
                yield [64 + (MOST_TOKENS - 64) * step // max(count - 1, 1)] * self.layers
            elif self.lengths == "step":
                yield [draw.randint(1024, MOST_TOKENS)] * self.layers
            else:
                yield [draw.randint(1024, MOST_TOKENS) for _ in range(self.layers)]


WORKLOADS = {
    "rising": Workload("rising", layers=1),
    "per-layer": Workload("layer"),
    "per-step": Workload("step"),
    "beside-weights": Workload("step", weight_bytes=30 * GIB, logit_bytes=4 * GIB),
    "overlapping": Workload("rising", layers=1, kept=1),
    "first-in-first-out": Workload("layer", layers=1, kept=LAYERS),
    "one-for-ever": Workload("step", keeps_one_for_ever=True),
}


@dataclass(frozen=True)
class Result:
    """Bytes a rank."""

    peak: float
    left: float
    in_place: float


class Loop:
    """The ranks share one GPU, and with it each workload's bytes."""

    def __init__(self, process_group: Any, steps: int) -> None:
        self._process_group = process_group
        self._ranks = process_group.size()
        self._steps = steps
        self._x = torch.ones(MOST_TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda")
        # Every rank gets as many rows as it sends.
        choices = torch.arange(MOST_TOKENS * TOP_K) * (EXPERTS // TOP_K + 1) % EXPERTS
        self._ids = choices.view(-1, TOP_K).cuda()
        self._weights = torch.ones(MOST_TOKENS, TOP_K).cuda()

    def measure(self, workload: Workload, api: str) -> Result:
        torch.cuda.empty_cache()
        before = self._used()
        group, dispatch = self._open(api)
        opened = self._used()
        peak, in_place = self._run(workload, group, dispatch)
        torch.cuda.empty_cache()
        left = self._used()
        if group is not None:
            group.close()
        return Result((max(peak, opened) - before) / self._ranks, (left - before) / self._ranks, in_place)

    def _run(
        self, workload: Workload, group: tokenferry.Group | None, dispatch: Callable[[int], Tensor]
    ) -> tuple[int, float]:
        pinned = [self._bytes(workload.weight_bytes // self._ranks)]
        outputs: deque[Tensor] = deque()
        peak, placed = 0, []
        for step, lengths in enumerate(workload.steps(self._steps)):
            for tokens in lengths:
                outputs.append(dispatch(tokens))
                placed.append(group is None or group.in_arena(outputs[-1]))
            if workload.keeps_one_for_ever and step == 3:
                pinned.append(outputs[len(outputs) // 2])
            logits = self._bytes(workload.logit_bytes // self._ranks)
            peak = max(peak, self._used())
            del logits
            while len(outputs) > workload.kept:
                outputs.popleft()
        return peak, sum(placed) / len(placed)

    def _open(self, api: str) -> tuple[tokenferry.Group | None, Callable[[int], Tensor]]:
        x, ids, weights = self._x, self._ids, self._weights
        if api == "torch":
            return None, lambda tokens: x.new_empty((tokens * TOP_K, HIDDEN))
        if api == "tokenferry":
            group = tokenferry.Group(self._process_group)

            def by_group(tokens: int) -> Tensor:
                routing = tokenferry.Routing(ids[:tokens], EXPERTS, layout="by_expert")
                return group.dispatch(x[:tokens], routing, weights=weights[:tokens]).x

            return group, by_group
        buffer = deep_ep.ElasticBuffer(
            self._process_group, num_max_tokens_per_rank=MOST_TOKENS, hidden=HIDDEN, num_topk=TOP_K
        )

        def by_buffer(tokens: int) -> Tensor:
            return buffer.dispatch(
                x[:tokens], ids[:tokens], weights[:tokens], num_experts=EXPERTS, do_expand=True
            )[0]

        return buffer.tokenferry, by_buffer

    def _used(self) -> int:
        torch.cuda.synchronize()
        dist.barrier(self._process_group)
        free, total = torch.cuda.mem_get_info()
        dist.barrier(self._process_group)
        return total - free

    @staticmethod
    def _bytes(count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device="cuda")


def run_rank(process_group: Any, names: list[str], steps: int) -> bool:
    """Print a line per workload and API, and return whether all met their bounds."""
    loop, passed = Loop(process_group, steps), True
    Loop(process_group, 1).measure(WORKLOADS["rising"], "tokenferry")  # Loads the kernels.
    for name in names:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        baseline = loop.measure(WORKLOADS[name], "torch").peak
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        for api in ("tokenferry", "deep_ep"):
            got = loop.measure(WORKLOADS[name], api)
            met = (
                got.peak <= PEAK_FACTOR * baseline + SLACK_BYTES
                and got.left <= SLACK_BYTES
                and got.in_place >= LEAST_IN_PLACE
            )
            passed &= met
            if process_group.rank() == 0:
                sizes = (f"{size / MIB:.0f}" for size in (baseline, got.peak, got.left))
                cells = (
                    name,
                    process_group.size(),
                    api,
                    *sizes,
                    f"{got.in_place:.0%}",
                    "yes" if met else "NO",
                )
                print("|", " | ".join(map(str, cells)), "|", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="processes on one GPU")
    parser.add_argument("--steps", type=int, help="default: 300 for one rank, 10 for several")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    arguments = parser.parse_args()
    print("| Workload | Ranks | API | `torch.empty` MiB | Peak MiB | Left MiB | In place | Within bounds |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    passed = True
    for ranks in arguments.ranks:
        # Processes take turns on a GPU, so each call of several costs milliseconds.
        steps = arguments.steps or (300 if ranks == 1 else 10)
        passed &= all(tokenferry.launch(run_rank, ranks, arguments.workloads, steps, device="cuda:0"))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
