"""Time `tokenferry.indices_to_multihot` beside the same in PyTorch operations. Results are checked.

"scatter" is PyTorch without a host wait. "masks" selects the valid slots with a boolean mask, as
Megatron-Core's unfused path does; it waits on the host, so no graph can hold it.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable

import torch

import tokenferry
from tokenferry._tools.bench.job import choose_device
from tokenferry._tools.bench.ranks import Ranks, run_on_ranks
from tokenferry._tools.bench.run import device_name
from tokenferry._tools.bench.timing import EagerTimer, GraphTimer, Step

Tensor = torch.Tensor
Conversion = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]

CALLS_PER_BATCH = 400


def by_scatter(indices: Tensor, probs: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    shape = (len(indices), experts + 1)
    columns = indices.masked_fill(indices < 0, experts)
    chosen = probs.new_zeros(shape, dtype=torch.bool).scatter_(1, columns, True)
    dense = probs.new_zeros(shape).scatter_(1, columns, probs)
    return chosen[:, :experts].contiguous(), dense[:, :experts].contiguous()


def by_masks(indices: Tensor, probs: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    rows, slots = (indices >= 0).nonzero(as_tuple=True)
    places = rows, indices[rows, slots]
    dense = probs.new_zeros((len(indices), experts)).index_put_(places, probs[rows, slots])
    chosen = torch.zeros_like(dense, dtype=torch.bool)
    chosen[places] = True
    return chosen, dense


CONVERSIONS: dict[str, Conversion] = {
    "tokenferry": tokenferry.indices_to_multihot,
    "scatter": by_scatter,
    "masks": by_masks,
}


def time_step(ranks: Ranks, step: Step, mode: str, expected: tuple[Tensor, ...]) -> float:
    step()
    if mode == "graph":
        timer: EagerTimer = GraphTimer(ranks, step, lambda: None, CALLS_PER_BATCH)
    else:
        timer = EagerTimer(ranks, step, lambda: None)
    torch.testing.assert_close(timer.run(), expected, rtol=0, atol=0)
    microseconds = timer.microseconds()
    timer.close()
    return microseconds


def benchmark(ranks: Ranks, rows: int, top_k: int, experts: int) -> None:
    torch.manual_seed(0)
    # Distinct ids, half of them on another rank.
    indices = torch.rand(rows, max(2 * experts, top_k), device=ranks.device).topk(top_k).indices
    indices[indices >= experts] = -1
    probs = torch.rand(rows, top_k, device=ranks.device)
    gradient = torch.rand(rows, experts, device=ranks.device)

    def forward(convert: Conversion) -> tuple[Tensor, ...]:
        return convert(indices, probs, experts)

    def forward_and_backward(convert: Conversion) -> tuple[Tensor, ...]:
        leaf = probs.detach().requires_grad_()
        return torch.autograd.grad(convert(indices, leaf, experts)[1], leaf, gradient)

    print(
        f"{rows} rows, top-{top_k}, {experts} experts on {device_name(ranks.device)}; microseconds per call"
    )
    for work in (forward, forward_and_backward):
        expected = work(by_masks)
        for mode in ("eager", "graph") if ranks.on_gpu else ("eager",):
            times = {
                name: time_step(ranks, functools.partial(work, convert), mode, expected)
                for name, convert in CONVERSIONS.items()
                if (name, mode) != ("masks", "graph")
            }
            ours = times.pop("tokenferry")
            others = "  ".join(f"{name} {time:.1f} ({time / ours:.1f}x)" for name, time in times.items())
            print(
                f"{work.__name__.replace('_', ' '):<21}{mode:<7}tokenferry {ours:.1f}  {others}", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"))
    parser.add_argument("--rows", type=int, default=32768)
    parser.add_argument("--top-k", type=int, default=7)
    parser.add_argument("--experts", type=int, default=20)
    options = parser.parse_args()
    shape = options.rows, options.top_k, options.experts
    if min(shape) < 1:
        parser.error("--rows, --top-k and --experts must be at least 1")
    run_on_ranks(benchmark, 1, choose_device(options.device), False, *shape)


if __name__ == "__main__":
    main()
