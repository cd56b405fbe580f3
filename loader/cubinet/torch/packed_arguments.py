"""Checks what `pack_weight` is given, and finds its group size."""

from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import dtype_name
from cubinet.format.schema import SCALE_BLOCK
from cubinet.format.weights.base import Given, WeightFormat
from cubinet.format.weights.formats import FORMATS
from cubinet.ops.gemm.problem import MAX_EXTENT
from cubinet.ops.gemm.shapes import check_halves

_ZERO_DTYPES = ("uint8", "int8", "int16", "int32", "int64")
_LARGEST_ZERO = 16  # GPTQ stores one less than its zero points, so they reach one past the codes


class Checked(NamedTuple):
    """`given` has scales for every row."""

    format: WeightFormat
    group_size: int | None
    given: Given


def checked(name: str, given: Given, group_size: int | None, *, gated: bool) -> Checked:
    """Of shapes, dtypes and devices. `range_faults` looks at the values."""
    if not isinstance(name, str) or name not in FORMATS:
        raise ArgumentError(f"format must be one of {', '.join(FORMATS)}, not {name!r}")
    format, (values, scales, zeros) = FORMATS[name], given
    _check_tensor("values", values, (format.values_dtype,), format, values)
    if values.dim() not in (2, 3) or not all(0 < extent <= MAX_EXTENT for extent in values.shape):
        raise ArgumentError(f"values must be (N, K) or (E, N, K) and not empty, and has shape {tuple(values.shape)}")
    if gated:
        check_halves(values.shape[-2], "values' rows")
    _check_tensor("scales", scales, format.scale_dtypes, format, values)
    if zeros is not None:
        _check_tensor("zeros", zeros, _ZERO_DTYPES if format.takes_zeros else (), format, values)
    *rows, k = values.shape
    sizes = format.group_sizes if group_size is None else (_asked_size(format, group_size, k),)
    if scales is None:
        return Checked(format, None, given)

    if zeros is not None and zeros.shape != scales.shape:
        raise ArgumentError(f"zeros has shape {tuple(zeros.shape)}, and must have scales' {tuple(scales.shape)}")
    if scales.shape == (*rows,) or scales.numel() == 1:
        shape = (*rows, 1) if scales.numel() > 1 else (1,) * values.dim()
        scales = scales.reshape(shape).expand(*rows, 1)
        zeros = None if zeros is None else zeros.reshape(shape).expand(*rows, 1)
    *experts, n = rows
    blocks = (*experts, -(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK))
    if format.takes_blocks and SCALE_BLOCK in sizes and scales.shape == blocks:
        return Checked(format, SCALE_BLOCK, Given(values, scales.repeat_interleave(SCALE_BLOCK, -2)[..., :n, :], None))
    return Checked(format, _group_size(format, sizes, values, scales), Given(values, scales, zeros))


def _check_tensor(name: str, tensor: object, dtypes: tuple[str, ...], format: WeightFormat, values: Tensor) -> None:
    if not dtypes:
        if tensor is not None:
            raise ArgumentError(f"{format.name} takes no {name}")
        return
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        raise ArgumentError(f"{format.name} needs {name} as a plain torch tensor, not {type(tensor).__name__}")
    if dtype_name(tensor.dtype) not in dtypes:
        raise ArgumentError(f"{name} is {dtype_name(tensor.dtype)}, and {format.name} takes {' or '.join(dtypes)}")
    if tensor.device != values.device:
        raise ArgumentError(f"{name} is on {tensor.device}, and values is on {values.device}")


def _asked_size(format: WeightFormat, asked: object, k: int) -> int | None:
    """One of the format's own sizes stays so even where it is K, since a bundle may have been built for it alone."""
    for size in sorted(format.group_sizes, key=lambda size: size is None):
        if isinstance(asked, Integral) and asked == (size or k):
            return size
    sizes = " or ".join(str(each or "K") for each in format.group_sizes)
    raise ArgumentError(f"group_size is {asked!r}, and {format.name} takes {sizes}")


def _group_size(format: WeightFormat, sizes: tuple[int | None, ...], values: Tensor, scales: Tensor) -> int | None:
    """The one among `sizes` that the shape of `scales` is for."""
    *rows, k = values.shape
    shapes = {size: (*rows, -(-k // (size or k))) for size in sizes}
    fitting = [size for size, shape in shapes.items() if scales.shape == shape]
    if None in fitting:
        return None
    count = scales.shape[-1] if scales.shape[:-1] == (*rows,) else 0
    even_size = k // count if count and k % count == 0 else None
    if fitting and (even_size in (None, *fitting) or len(shapes) == 1):
        return fitting[0]
    found = f"has shape {tuple(scales.shape)}" + (f", as for groups of {even_size}" if even_size else "")
    if fitting:
        raise ArgumentError(f"scales {found}; if they are of {fitting[0]} with a short last one, pass that group_size")
    allowed = [f"{shape} for groups of {size}" if size else f"{shape} for rows" for size, shape in shapes.items()]
    raise ArgumentError(f"scales {found}, and {format.name} takes {', or '.join(allowed)}")


def range_faults(format: WeightFormat, given: Given) -> dict[str, Tensor]:
    """For some rows: each thing that may be wrong, and on the device whether it is."""
    values, scales, zeros = given
    faults = {}
    if format.largest_code is not None:
        faults[f"values must be codes from 0 to {format.largest_code}"] = values.max() > format.largest_code
    if values.is_floating_point():
        faults["values must be finite"] = ~values.bfloat16().isfinite().all()
    if scales is not None:
        faults["scales must be finite"] = ~scales.isfinite().all()
    if zeros is not None:
        faults[f"zeros must be from 0 to {_LARGEST_ZERO}"] = (zeros.min() < 0) | (zeros.max() > _LARGEST_ZERO)
    return faults
