"""A step: what a layer pays for a dispatch, a kernel that depends on it, and a combine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .paths import HookedPath, Path
from .reference import Received, Reference
from .workload import Case

Tensor = torch.Tensor
# The outputs of each microbatch's dispatch and combine.
StepOutputs = list[tuple[Received, Tensor]]

# 16 MiB of float32. PyTorch sums rows of this length in a single kernel.
_WEIGHTS_SHAPE = (1024, 4096)


class Microbatch(NamedTuple):
    """Rows land in the same places every time, so the experts' outputs can be made beforehand."""

    reference: Reference
    expert_outputs: Tensor


def make_step(
    path: Path, case: Case, microbatches: Sequence[Microbatch], counters: Sequence[Tensor | None]
) -> Callable[[], StepOutputs]:
    """`counters` receive the bytes that the dispatch and the combine of one microbatch move across ranks."""
    ticks = torch.zeros(1, dtype=torch.int32, device=path.ranks.device)
    if isinstance(path, HookedPath) and case.hooked:
        return lambda: _interleave(path, case, microbatches, counters, ticks)
    dispatch, combine = path.dispatcher(case.parts[0], counters[0]), path.combiner(case.parts[1], counters[1])

    def step() -> StepOutputs:
        received = dispatch()
        ticks.add_(1)
        return [(received, combine(microbatches[0].expert_outputs, received.handle))]

    return step


def _interleave(
    path: HookedPath,
    case: Case,
    microbatches: Sequence[Microbatch],
    counters: Sequence[Tensor | None],
    ticks: Tensor,
) -> StepOutputs:
    """One microbatch's rows travel while the other's experts run, as servers overlap them."""
    dispatch, combine = case.parts
    counted = [counters, (None, None)]
    sent = [path.send(dispatch, each.reference.x, counted[i][0]) for i, each in enumerate(microbatches)]
    outputs, hooks = [], []
    for i, (received, hook) in enumerate(sent):
        hook()
        ticks.add_(1)
        sums, hook = path.send_back(combine, microbatches[i].expert_outputs, received.handle, counted[i][1])
        outputs.append((received, sums))
        hooks.append(hook)
    for hook in hooks:
        hook()
    return outputs


def make_weights_read(device: torch.device) -> Callable[[], Tensor]:
    """Return a read that pushes a step's code and data out of the caches, as a layer's weights do."""
    weights = torch.ones(_WEIGHTS_SHAPE, dtype=torch.float32, device=device)
    sums = weights.sum(1)
    return lambda: torch.sum(weights, 1, out=sums)
