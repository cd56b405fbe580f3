"""The calls that are made on one layer."""

from typing import Any

from cubinet.format.dtypes import HALVES
from cubinet.format.weights.formats import FORMATS
from cubinet.ops.gated_linear.spec import GATES
from cubinet_aot.manifest.workload import Case
from cubinet_aot.models.layer import FLOAT12, Layer, Role


def _case(layer: Layer, **keys: Any) -> Case:
    if packing := layer.scheme and layer.scheme.packing:
        is_one_group = packing.group_size in (None, layer.k) and None in FORMATS[packing.format].group_sizes
        keys |= {"weights": packing.format, "group_size": "row" if is_one_group else packing.group_size}
    return Case.of((layer.n, layer.k), 1, bias=layer.bias, **keys)._replace(name=layer.label)


def by_accelerate(layer: Layer, dtype: str) -> list[Case]:
    """The layer as it is. One that is quantized, or has a forward of its own, is left to that."""
    if layer.scheme == FLOAT12 and layer.is_plain and not layer.stays_float32:
        return [_case(layer, dtype=dtype)]
    if layer.scheme or not layer.is_plain:
        return []
    keys = {"dtype": "float32" if layer.stays_float32 else dtype, "b_layout": "row" if layer.is_conv1d else "column"}
    cases = [_case(layer, **keys)]
    if keys["dtype"] == "float32":
        cases.append(_case(layer, **keys, tf32=True))  # it follows torch's setting
    return cases


def by_an_engine(layer: Layer, dtype: str) -> list[Case]:
    """The layer alone, and with what follows it fused in: an engine that does not compile makes only the first."""
    if (scheme := layer.scheme) and not (scheme.packing and dtype in HALVES):
        if scheme.dtype is None:
            return []
        if scheme.scaling == "block":
            layer = layer._replace(bias=False)  # vLLM adds it itself
        out_dtype = None if dtype == "bfloat16" else dtype
        return [_case(layer, op="scaled_gemm", dtype=scheme.dtype, scaling=scheme.scaling, out_dtype=out_dtype)]
    cases = [_case(layer, dtype=dtype)]
    if layer.roles == (Role.GATE, Role.UP) and layer.activation in GATES and not layer.bias:
        cases.append(_case(layer, op="gated_linear", dtype=dtype, activation=layer.activation))
    elif layer.roles == (Role.UP,) and layer.activation != "none":
        cases.append(_case(layer, dtype=dtype, activation=layer.activation))
    elif layer.roles == (Role.OUTPUT,):
        cases.append(_case(layer, dtype=dtype, residual=True))
    return cases
