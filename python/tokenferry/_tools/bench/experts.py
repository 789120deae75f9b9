"""A Mixture-of-Experts layer of small SwiGLU MLPs, expert-parallel and dense."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn.functional import silu

from ..._plan import Layout
from .ranks import WrongResult
from .reference import Reference, poison

Tensor = torch.Tensor

_WIDTH = 32
_BANK_ROWS = 256
_EXPERTS_PER_GEMM = 64
# Three roundings to BF16 give about 0.003; one missing expert of 128 gives 0.09.
TOLERANCE = 0.02


class Experts:
    """Each expert draws its weight rows from a shared bank, so every rank can afford to know all."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        workload = reference.workload
        random = np.random.default_rng(2)
        bank = random.standard_normal((_BANK_ROWS, workload.hidden), np.float32)
        self._bank = reference.tensor(bank) * (2 / workload.hidden**0.5)
        self._picks = reference.tensor(random.integers(_BANK_ROWS, size=(3, workload.experts, _WIDTH)))
        self._expected = self._dense()

    def apply(self, layout: Layout, received: Tensor, outputs: Tensor, weigh: bool) -> None:
        """Run this rank's experts on the rows that it received, into `outputs`."""
        reference = self._reference
        placement = reference.placements[layout]
        sums = torch.zeros(len(placement.tokens), received.shape[-1], device=received.device)
        for local in range(reference.local_experts):
            rows, columns = (placement.ids == local).nonzero(as_tuple=True)
            x = received[placement.index(rows, received)].float()
            gates = placement.weights[rows, columns] if weigh else x.new_ones(len(rows))
            sums[rows] += self._mlps(x, reference.first_expert + local, gates[:, None])
        poison(outputs)
        outputs[placement.index(slice(0, len(sums)), outputs)] = sums.bfloat16()

    def check(self, combined: Tensor) -> float:
        """Return the largest error of a token, relative to its output in the dense layer."""
        errors = (combined.float() - self._expected).norm(dim=1) / self._scale
        worst = int(errors.nan_to_num(float("inf")).argmax())
        if not errors[worst] <= TOLERANCE:
            raise WrongResult(
                f"token {worst} is off the dense reference by {errors[worst]:.3g}; the limit is {TOLERANCE}"
            )
        return float(errors[worst])

    @property
    def _scale(self) -> Tensor:
        """A token's own norm, or the mean if that is more: terms can cancel, but their rounding does not."""
        norms = self._expected.norm(dim=1)
        return norms.clamp(min=max(float(norms.mean()), 1e-30))

    def _dense(self) -> Tensor:
        """Run every expert on every one of this rank's tokens, with weight zero unless it was chosen."""
        reference = self._reference
        x = reference.x.float()
        gates = x.new_zeros(len(x), reference.workload.experts + 1)
        gates = gates.scatter_(1, reference.ids + 1, reference.weights)[:, 1:]
        result = torch.zeros_like(x)
        for first in range(0, gates.shape[1], _EXPERTS_PER_GEMM):
            result += self._mlps(x, first, gates[:, first : first + _EXPERTS_PER_GEMM])
        return result

    def _mlps(self, x: Tensor, first: int, gates: Tensor) -> Tensor:
        """Return the sum of the experts from `first` on, each weighted by its column of `gates`."""
        gate, up, down = self._bank[self._picks[:, first : first + gates.shape[1]].flatten(1)]
        return (silu(x @ gate.T) * (x @ up.T) * gates.repeat_interleave(_WIDTH, dim=1)) @ down
