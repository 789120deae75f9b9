"""The layer's CUDA kernels against plain PyTorch, at sizes around each of their tiles."""

import pytest
import torch

from tokenferry.nn import _grouped, _kernels
from tokenferry.nn._quantized import FP8, Quantized

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16
UNUSED = 16


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    torch.manual_seed(0)
    empty = torch.empty

    def poisoned(*shape, **options):
        tensor = empty(*shape, **options)
        tensor.view(torch.uint8).fill_(0xFF)
        return tensor

    monkeypatch.setattr(torch, "empty", poisoned)


def ends_of(counts, device):
    return torch.tensor(counts).cumsum(0).int().to(device)


def rows_for(counts, width, dtype=BF16):
    """Of very different sizes. The unused ones are NaN."""
    x = torch.randn(sum(counts) + UNUSED, width) * torch.randint(-3, 3, (sum(counts) + UNUSED, 1)).exp2()
    x[sum(counts) :] = torch.nan
    return x.to(dtype)


def quantized(matrix, block):
    """With scales that are no powers of two."""
    scales = torch.rand(*matrix.shape[:-2], matrix.shape[-2] // block[0], matrix.shape[-1] // block[1]) + 0.5
    return Quantized(matrix.to(FP8), scales)


def to(x, device):
    return Quantized(x.values.to(device), x.scales.to(device)) if isinstance(x, Quantized) else x.to(device)


def cast(matrix):
    """A scale for each row: the least power of two that brings it within 448."""
    scales = (matrix.abs().amax(-1, keepdim=True).double().clamp(min=2.0**-60) / 448).log2().ceil().exp2()
    return (matrix / scales.float()).to(FP8), scales.float()


def assert_cast(values, scales, matrix):
    wanted_values, wanted_scales = cast(matrix)
    assert torch.equal(scales.cpu().flatten(), wanted_scales.flatten())
    assert torch.equal(values.cpu().float(), wanted_values.float())


@pytest.mark.parametrize("width", [8, 48, 256, 1040, 7168, 32768])
def test_rows_are_cast_with_one_scale_each(device, width):
    counts = (3, 0, 34)
    x, ends = rows_for(counts, width), ends_of(counts, device)
    x[1], x[2] = 0, x[2] * 2.0**-40
    for source in [x] + [quantized(x, (1, 128))] * (width % 128 == 0):
        out = _kernels.cast(to(source, device), ends)
        assert_cast(out.values[:-UNUSED], out.scales[:-UNUSED], source.float()[:-UNUSED])
        assert out.scales[-UNUSED:].isnan().all()


@pytest.mark.parametrize("block", [None, (128, 128), (1, 384)])
def test_weights_are_cast_either_way_round_if_they_got_rows(device, block):
    weight, ends = torch.randn(3, 256, 384).to(BF16), ends_of((16, 0, 16), device)
    weight = quantized(weight, block) if block else weight
    for transposed in False, True:
        out = _kernels.cast(to(weight, device).mT if transposed else to(weight, device), ends)
        wide = weight.float().mT if transposed else weight.float()
        assert_cast(out.values[::2], out.scales[::2], wide[::2])
        assert out.values[1].float().isnan().all()
    for dtype in (BF16, torch.float16, torch.float32) if block else ():
        wide = _kernels.dequantize(to(weight, device), ends, dtype).cpu()
        assert torch.equal(wide[::2], weight.float().to(dtype)[::2]) and wide[1].isnan().all()


@pytest.mark.parametrize(("counts", "width"), [((16, 0, 272, 48), 144), ((0, 0), 16), ((4400, 32), 128)])
def test_groups_are_transposed_with_a_scale_for_each_column(device, counts, width):
    x, ends = rows_for(counts, width), ends_of(counts, device)
    for source, least_length in (x, 0), (quantized(x, (1, width)), 2048):
        values, scales = _kernels.cast_groups(to(source, device), ends, least_length)
        assert values.shape[1] >= least_length
        groups, start = source.float()[:-UNUSED].split(counts), 0
        for group, end, own in zip(groups, _kernels.padded(ends).tolist(), scales.split(width), strict=True):
            assert end - start > len(group)
            zeros = torch.zeros(end - start - len(group), width)
            assert_cast(values[:, start:end], own, torch.cat([group, zeros]).T)
            start = end


@pytest.mark.parametrize("width", [8, 104, 768, 2056])
@pytest.mark.parametrize(
    ("dtype", "fp8"), [(BF16, False), (BF16, True), (torch.float16, False), (torch.float32, False)]
)
def test_swiglu_and_its_gradients(device, width, dtype, fp8):
    counts = (20, 1)
    gate_up, grad = rows_for(counts, 2 * width, dtype), rows_for(counts, width, dtype)
    weights, ends = torch.rand(len(grad)), ends_of(counts, device)
    leaves = [tensor[:-UNUSED].double().requires_grad_() for tensor in (gate_up, weights)]
    gate, up = leaves[0].chunk(2, dim=1)
    wanted = torch.nn.functional.silu(gate) * up * leaves[1][:, None]
    wanted.backward(grad[:-UNUSED].double())

    inputs = gate_up.to(device), weights.to(device), ends
    grad_gate_up, grad_weights = _kernels.swiglu_backward(*inputs, grad.to(device), fp8)
    rounding = torch.finfo(FP8 if fp8 else dtype).eps / 2
    for actual, expected in (_kernels.swiglu(*inputs, fp8), wanted), (grad_gate_up, leaves[0].grad):
        error = (actual.float().cpu()[:-UNUSED] - expected).abs()
        subnormal = 2.0**-25 if dtype == torch.float16 else 0
        peaks = expected.abs().amax(1, keepdim=True)
        assert (error <= rounding * expected.abs() + 1e-5 * peaks + subnormal).all()
    torch.testing.assert_close(grad_weights.cpu()[:-UNUSED].double(), leaves[1].grad, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("channels", "width", "block"),
    [(8, 16, None), (136, 400, None), (144, 528, (1, 528)), (256, 640, (128, 128))],
)
@pytest.mark.parametrize("counts", [(1, 0, 17, 64, 300, 0), (*[0] * 31, 65, 2, *[0] * 36, 1)], ids=len)
def test_few_rows_are_multiplied_by_their_own_expert(device, counts, channels, width, block):
    x, weight = rows_for(counts, width), torch.randn(len(counts), channels, width).to(BF16)
    weight[1] = torch.nan
    weight = quantized(weight, block) if block else weight
    for rows in [x] + [quantized(x, (1, width))] * bool(block):
        out = torch.empty(len(x), channels, dtype=BF16, device=device)
        _kernels.multiply_few_rows(to(rows, device), to(weight, device), ends_of(counts, device), out)
        matrices = weight.float() if isinstance(rows, Quantized) else weight.float().to(BF16)
        groups = zip(rows.float()[:-UNUSED].split(counts), matrices, strict=True)
        wanted = torch.cat([group.double() @ matrix.double().T for group, matrix in groups])
        torch.testing.assert_close(out[:-UNUSED].cpu().double(), wanted, rtol=2**-8, atol=1e-3)
        assert out[-UNUSED:].isnan().all()


def test_few_rows_get_the_bits_that_they_would_among_many(device):
    if _grouped._architecture(device) != _grouped._HOPPER:
        pytest.skip("PyTorch's order of summation is only known on Hopper")
    x, weight = (torch.randn(shape, device=device).to(BF16) for shape in ((1024, 2880), (2, 512, 2880)))
    few = _grouped.grouped_linear(x[:40], weight, ends_of((9, 31), device), None, None, False)
    many = _grouped.grouped_linear(x, weight, ends_of((9, 1015), device), None, None, False)
    assert torch.equal(few, many[:40])
