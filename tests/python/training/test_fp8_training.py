"""Casts that gradients pass, and the FP8 layer, against references in float64."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from training_support import Problem, assert_near, leaf, open_group, own_experts

import tokenferry
from tokenferry import InvalidArgument, Routing
from tokenferry._dequantized import Dequantized
from tokenferry.nn import ExpertParallelMoE, _fp8

RANKS = 3
BF16 = torch.bfloat16


def rounded(x, dim=-1):
    """E4M3 under the least power of two that fits each vector along `dim`."""
    x = x.detach().cpu().double()
    if x.numel() == 0:
        return x
    scales = (x.abs().amax(dim, keepdim=True).clamp(min=1e-30) / 448).log2().ceil().exp2()
    return (x / scales).to(torch.float8_e4m3fn).double() * scales


def rounded_blocks(x):
    return rounded(x.unflatten(1, (-1, 128))).flatten(1)


def relative_error(actual, expected):
    return (actual.detach().cpu().double() - expected).norm() / expected.norm().clamp(min=1e-300)


def run_casts(process_group, device):
    with open_group(process_group, device) as group:
        problem = Problem((9, 0, 5), hidden=256, dtype=BF16)
        for asynchronous, size in ((False, 1.0), (True, 2.0**-36)):
            x, ids, weights = problem.inputs(group)
            grad = problem.grad[group.rank].to(device) * size
            routing = Routing(ids, problem.experts, layout="by_expert", alignment=16)
            got = group.dispatch(x, routing, cast="fp8_pow2", asynchronous=asynchronous)
            if asynchronous:
                got.event.wait()
            assert got.x.dtype == torch.float8_e4m3fn
            rows, arrived = got.dequantized * 2, []
            rows.register_hook(arrived.append)
            summed = group.combine(
                rows,
                got.plan,
                weights=weights if asynchronous else None,
                grad_cast="fp8_pow2",
                asynchronous=asynchronous,
            )
            if asynchronous:
                summed.event.wait()
            summed.x.backward(grad)
            factor = 2 * ((ids >= 0) * (weights.detach() if asynchronous else 1)).sum(1, keepdim=True).cpu()
            assert relative_error(summed.x, rounded_blocks(x) * factor) < 5e-3
            assert relative_error(x.grad, rounded_blocks(grad) * factor) < 5e-3
            if asynchronous:
                dots = 2 * (rounded_blocks(x) * rounded_blocks(grad)).sum(1, keepdim=True)
                assert_near(weights.grad, dots * (ids >= 0).cpu(), BF16)
            else:
                assert arrived[0].payload.dtype == torch.float8_e4m3fn
            with torch.no_grad():
                again = group.dispatch(x, got.plan, cast="fp8_pow2", zero_padding=True)
            assert torch.equal(again.dequantized, got.dequantized)

        got = group.dispatch(x, routing, cast="fp8")
        with pytest.raises(InvalidArgument, match="read-only"):
            got.dequantized.mul_(2)
        with pytest.raises(InvalidArgument, match="dequantized"):
            got.x.float().sum().backward()
        with pytest.raises(InvalidArgument, match="float32 scale"):
            group.dispatch(x.detach(), routing).dequantized  # noqa: B018


def test_gradients_of_any_size_pass_both_casts(processes):
    processes(RANKS, run_casts)


@pytest.mark.parametrize("dispatched", [False, True])
@pytest.mark.parametrize(
    ("counts", "hidden"), [((96, 0, 16, 208), 256), ((0, 0, 0, 0), 256), ((1504, 560), 2048)]
)
def test_all_three_products_are_those_of_fp8_operands(device, counts, hidden, dispatched):
    torch.manual_seed(0)
    ends = torch.tensor(counts, device=device).cumsum(0).int()
    used, unused = sum(counts), 32
    x, grad = (torch.randn(used + unused, width) * torch.rand(used + unused, 1) for width in (hidden, 144))
    x, grad = x.to(BF16), grad.to(BF16) * 2.0**-20
    weight = leaf(torch.randn(len(counts), 144, hidden), device, BF16)
    x[used:] = grad[used:] = torch.nan
    if dispatched:
        payload, scales = (
            x.to(torch.float8_e4m3fn),
            torch.randint(-3, 3, (len(x), hidden // 128)).float().exp2(),
        )
        x = payload.float() * scales.repeat_interleave(128, dim=1)
        rows = Dequantized(payload.to(device), scales.to(device)).requires_grad_()
    else:
        rows = leaf(x, device)
    out = _fp8.grouped_linear(rows, weight, ends, None, None, False)
    grad_x, grad_weight = torch.autograd.grad(out, (rows, weight), grad.to(device))
    for expert, part in enumerate(torch.arange(used).split(counts)):
        matrix = weight[expert]
        assert relative_error(out[part], rounded(x[part]) @ rounded(matrix).T) < 5e-3
        assert relative_error(grad_x[part], rounded(grad[part]) @ rounded(matrix, 0)) < 5e-3
        assert relative_error(grad_weight[expert], rounded(grad[part], 0).T @ rounded(x[part], 0)) < 5e-3


def run_layer(process_group, device):
    with open_group(process_group, device) as group:
        for capacity, used_experts in ((None, None), (256, None), (None, 2)):
            problem = Problem((20, 0, 13), used_experts=used_experts, hidden=128, intermediate=32, dtype=BF16)
            problem.grad = [grad * 2.0**-30 for grad in problem.grad]
            layer = ExpertParallelMoE.from_weights(
                group, problem.gate_up_proj, problem.down_proj, capacity=capacity, fp8=True
            )
            results = []
            for forward in (layer, lambda *inputs, f=layer: checkpoint(f, *inputs, use_reentrant=False)):
                x, ids, weights = problem.inputs(group)
                out = forward(x, ids, weights)
                inputs = (x, weights, *layer.parameters())
                grads = torch.autograd.grad(out, inputs, problem.grad[group.rank].to(device))
                own = [own_experts(grad, len(layer.local_experts)) for grad in grads[2:]]
                results.append((out, *grads[:2], *own))
            for actual, repeated, expected in zip(*results, problem.expected(group), strict=True):
                assert torch.equal(actual, repeated)
                error = relative_error(actual, expected.detach())
                assert 0.01 < error < 0.12 if expected.any() else error == 0  # BF16 would be closer.
            with torch.no_grad():
                assert torch.equal(layer(x, layer.plan(ids), weights), out)
                assert torch.equal(torch.compile(layer, backend="eager")(x, ids, weights), out)

        for pattern, sizes, options in [
            ("hidden_size is 64; fp8 needs a multiple of 128", (64, 16), {}),
            ("intermediate_size is 8", (128, 8), {}),
            ("capacity is 100", (128, 16), {"capacity": 100}),
        ]:
            with pytest.raises(InvalidArgument, match=pattern):
                ExpertParallelMoE(group, 4, *sizes, fp8=True, **options)
        with pytest.raises(tokenferry.InvalidArgument, match="fp8 needs bfloat16"):
            layer.float()(x.float(), ids, weights)


def test_the_layer_is_within_fp8_rounding_of_the_dense_one(processes):
    processes(RANKS, run_layer)
