"""Calls that between them reach every artifact of the released bundle, each with its result in plain torch."""

from typing import NamedTuple

import torch
from torch.nn import functional

# No extent is a whole number of tiles or of scale blocks.
M, N, K = 150, 328, 272
ENDS = [40, 40, 141]  # one group is empty, and the last rows are in none
E4M3, FP8_ERROR = torch.float8_e4m3fn, 1e-2


class Call(NamedTuple):
    """`error` is the share of a typical value that a result may be off by, beyond its rounding. None means exact."""

    op: str
    args: tuple
    kwargs: dict
    expected: torch.Tensor
    error: float | None = 1e-4


def _normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def _scales(*shape):
    return torch.rand(shape) * 0.1 + 0.01


def _blocks(extent):
    return -(-extent // 128)


def _block_product(a, b, scale_a, scale_b):
    wide_a = scale_a.double().repeat_interleave(128, 1)[:, :K]
    wide_b = scale_b.double().repeat_interleave(128, 0).repeat_interleave(128, 1)[:K, :N]
    return (a.double() * wide_a) @ (b.double() * wide_b)


def _by_group(product):
    """`product(group)` is what all rows would give in that group."""
    result = torch.zeros(M, N, dtype=torch.float64)
    for group, (start, end) in enumerate(zip([0, *ENDS[:-1]], ENDS, strict=True)):
        result[start:end] = product(group)[start:end]
    return result


def linear():
    x, weight, bias, residual = _normal(M, K), _normal(N, K), _normal(N), _normal(M, N)
    expected = functional.silu(x.double() @ weight.double().T + bias) + residual
    return Call("linear", (x, weight, bias), {"activation": "silu", "residual": residual}, expected)


def gated():
    x, weight = _normal(M, K), _normal(2 * N, K)
    gate, up = (x.double() @ weight.double().T).chunk(2, -1)
    expected = functional.gelu(gate, approximate="tanh") * up
    return Call("gated_linear", (x, weight), {"activation": "gelu_tanh"}, expected)


def fused():
    a, b, c = (_normal(*shape, dtype=torch.float16) for shape in ((M, K), (N, K), (M, N)))
    operands = {"C": c, "bias": torch.randn(N), "alpha": 0.5, "peak": torch.empty(M, 1)}
    expected = (0.5 * a.double() @ b.double().T + c + operands["bias"]).relu()
    return Call("gemm", (a, b.T), {"epilogue": "scaled_relu", "operands": operands}, expected)


def strided_batches():
    a, b = torch.randn(3, M, 2 * K)[..., ::2], torch.randn(K, N + 1)[:, 1:]
    return Call("gemm", (a, b), {}, a.double() @ b.double())


def row_scales():
    a, b, scale_a, scale_b = _normal(M, K, dtype=E4M3), _normal(N, K, dtype=E4M3).T, _scales(M, 1), _scales(1, N)
    expected = (a.double() * scale_a) @ (b.double() * scale_b)
    return Call("scaled_gemm", (a, b, scale_a, scale_b), {}, expected, FP8_ERROR)


def block_scales():
    a, b, bias = _normal(M, K, dtype=E4M3), _normal(N, K, dtype=E4M3).T, _normal(N) / 8
    scale_a, scale_b = _scales(_blocks(K), M).T, _scales(_blocks(K), _blocks(N))
    expected = _block_product(a, b, scale_a, scale_b) + bias
    return Call("scaled_gemm", (a, b, scale_a, scale_b, bias), {}, expected, FP8_ERROR)


def groups():
    a, b = _normal(M, K), _normal(len(ENDS), N, K).mT
    expected = _by_group(lambda group: a.double() @ b[group].double())
    return Call("grouped_gemm", (a, b, torch.tensor(ENDS, dtype=torch.int32)), {}, expected)


def groups_with_block_scales():
    a, b = _normal(M, K, dtype=E4M3), _normal(len(ENDS), N, K, dtype=E4M3).mT
    scale_a, scale_b = _scales(M, _blocks(K)), _scales(len(ENDS), _blocks(K), _blocks(N))
    expected = _by_group(lambda group: _block_product(a, b[group], scale_a, scale_b[group]))
    args = a, b, torch.tensor(ENDS, dtype=torch.int32)
    return Call("grouped_gemm", args, {"scale_a": scale_a, "scale_b": scale_b}, expected, FP8_ERROR)


def padded_copy():
    source, out = _normal(M, 77, dtype=torch.float16), torch.empty(M + 2, 81, dtype=torch.float16)
    return Call("copy", (source,), {"out": out, "pad": 1.5}, functional.pad(source, (0, 4, 0, 2), value=1.5), None)


def _transposed(*shape):
    source = _normal(*shape, dtype=torch.float16).mT
    return Call("copy", (source,), {}, source.contiguous(), None)


def transpose():
    return _transposed(2, N, K)


def interleave():
    return _transposed(3, 4096)


def deinterleave():
    return _transposed(4096, 3)


def custom():
    x, y = torch.randn(M, N), torch.randn(M, N)
    return Call("run", ("add", x, y, torch.empty(M, N)), {}, x + y, None)


_MAKERS = (
    linear,
    gated,
    fused,
    strided_batches,
    row_scales,
    block_scales,
    groups,
    groups_with_block_scales,
    padded_copy,
    transpose,
    interleave,
    deinterleave,
    custom,
)
NAMES = {maker.__name__: maker for maker in _MAKERS}


def make(name, device):
    with torch.device(device):
        return NAMES[name]()
