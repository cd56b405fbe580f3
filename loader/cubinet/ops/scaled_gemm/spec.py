"""Checks the arguments of the scaled and the grouped GEMM, and turns them into a `GemmProblem`."""

from collections.abc import Sequence
from math import prod
from typing import Any

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import FLOAT8, FLOATS, dtype_name
from cubinet.format.schema import SCALE_BLOCK
from cubinet.format.view import View
from cubinet.ops.gemm.problem import Bound, GemmProblem, Mode
from cubinet.ops.gemm.spec import as_matrices, check_dtype, linear_epilogues, result_dtype
from cubinet.selection.problem import tensor_names

MAX_GROUPS = 2**16


def _blocks(extent: int) -> int:
    return -(-extent // SCALE_BLOCK)


def _block_scales(scale_a: View, scale_b: View) -> list[Bound]:
    return [Bound(3, (0, *scale_a.strides)), Bound(4, (0, *scale_b.strides)[-3:])]


def _check_scales(scale_a: View | None, scale_b: View | None) -> None:
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
        if scale is None:
            raise ArgumentError(f"8-bit inputs need {name}, a float32 tensor")
        check_dtype(scale, name, "float32")


def scaled_gemm(views: Sequence[Any], options: tuple[Any, ...], _: object) -> GemmProblem:
    (out, a, b, scale_a, scale_b, bias), (out_dtype, fast_accumulate) = views, options
    problem = GemmProblem(views, tensor_names("scaled_gemm"))
    if a is None or b is None or (len(a.shape), len(b.shape)) != (2, 2) or a.shape[1] != b.shape[0]:
        raise ArgumentError(f"a must be (M, K) and b (K, N), not {a and a.shape} and {b and b.shape}")
    if a.dtype not in (*FLOAT8, "int8"):
        raise ArgumentError(f"a is {a.dtype}; scaled_gemm takes {', '.join(FLOAT8)} and int8")
    _check_scales(scale_a, scale_b)
    (m, k), n = a.shape, b.shape[1]
    dtype = result_dtype(a, b, out, dtype_name(out_dtype or (out.dtype if out else "bfloat16")), problem.names)
    if dtype not in FLOATS:
        raise ArgumentError(f"the result of scaled_gemm can be {', '.join(FLOATS)}, not {dtype}")
    out = problem.set_out(out, (m, n), dtype)
    if bias is not None:
        check_dtype(bias, "bias", dtype)
        problem.bound["bias"] = Bound(5, (0, *bias.broadcast((1, n), "bias")))

    blocks = (m, _blocks(k)), (_blocks(k), _blocks(n))
    if (prod(scale_a.shape) == 1 or scale_a.shape == (m, 1)) and (prod(scale_b.shape) == 1 or scale_b.shape == (1, n)):
        for position, scale in ((3, scale_a), (4, scale_b)):
            problem.bound[problem.names[position]] = Bound(position, (0, 0, 0, *scale.strides)[-3:])
        mode = Mode(("scaled",), precision="fast" if fast_accumulate and a.dtype in FLOAT8 else "full")
    elif (scale_a.shape, scale_b.shape) == blocks and a.dtype in FLOAT8:
        problem.extras = _block_scales(scale_a, scale_b)
        mode = Mode(linear_epilogues(*problem.bound), block_scaled=True)
    else:
        raise ArgumentError(
            f"scale_a has shape {scale_a.shape} and scale_b has {scale_b.shape}. They must be one value or {(m, 1)}, "
            f"with one value or {(1, n)}; or, for float8, the block scales {blocks[0]} with {blocks[1]}"
        )
    problem.define(as_matrices(a, 1), as_matrices(b, 1), as_matrices(out, 1), mode)
    return problem


def grouped_gemm(views: Sequence[Any], options: tuple[Any, ...], _: object) -> GemmProblem:
    out, a, b, scale_a, scale_b, offsets = views
    problem = GemmProblem(views, tensor_names("grouped_gemm"))
    if a is None or b is None or (len(a.shape), len(b.shape)) != (2, 3) or a.shape[1] != b.shape[1]:
        raise ArgumentError(f"a must be (T, K) and b (E, K, N), not {a and a.shape} and {b and b.shape}")
    if a.dtype not in (dtypes := ("bfloat16", "float16", *FLOAT8)):
        raise ArgumentError(f"a is {a.dtype}; grouped_gemm takes {', '.join(dtypes)}")
    (m, k), (groups, _, n) = a.shape, b.shape
    if offsets is None or offsets.shape != (groups,):
        raise ArgumentError(
            f"offsets must have shape {(groups,)}, one end for each group, not {offsets and offsets.shape}"
        )
    if groups > MAX_GROUPS:
        raise ArgumentError(f"b has {groups} groups, and the limit is {MAX_GROUPS}")
    check_dtype(offsets, "offsets", "int32")
    out = problem.set_out(out, (m, n), result_dtype(a, b, out, None, problem.names))
    problem.extras = [Bound(5, offsets.strides)]
    if a.dtype in FLOAT8:
        _check_scales(scale_a, scale_b)
        if (scale_a.shape, scale_b.shape) != (blocks := ((m, _blocks(k)), (groups, _blocks(k), _blocks(n)))):
            shapes = f"scale_a has shape {scale_a.shape} and scale_b has {scale_b.shape}"
            raise ArgumentError(f"{shapes}. They must be the block scales {blocks[0]} with {blocks[1]}")
        problem.extras += _block_scales(scale_a, scale_b)
    elif scale_a or scale_b:
        raise ArgumentError(f"scales are for float8 inputs, and a is {a.dtype}")
    mode = Mode(("none",), block_scaled=a.dtype in FLOAT8, grouped=True)
    problem.define(as_matrices(a, 1), b, as_matrices(out, 1), mode)
    if groups == 0:
        problem.is_empty, problem.zeroed = True, (0,)
    return problem
