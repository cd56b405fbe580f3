"""Joins the layers that share an input, as vLLM does when it loads them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cubinet_aot.models.layer import Layer, Role
from cubinet_aot.models.roles import by_parent


class _Fusion(NamedTuple):
    """`parts` are in the order of their rows, each known by its role or by its name."""

    name: str
    parts: tuple[Role | str, ...]


_QKV = _Fusion("qkv_proj", (Role.QUERY, Role.KEY, Role.VALUE))
_FUSIONS = (
    _QKV,
    _Fusion("kv_proj", (Role.KEY, Role.VALUE)),
    _Fusion("gate_up_proj", (Role.GATE, Role.UP)),
    # Latent attention
    _Fusion("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    # Gated delta networks
    _Fusion("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    _Fusion("in_proj_ba", ("in_proj_b", "in_proj_a")),
)
_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn|encdec", re.IGNORECASE)  # its queries have another input


def _is(layer: Layer, part: Role | str) -> bool:
    return layer.roles == (part,) or layer.leaf == part


def fused_names(layer: Layer) -> list[str]:
    """The names that it may have once it is fused."""
    return [f"{layer.parent}.{each.name}" for each in _FUSIONS if any(_is(layer, part) for part in each.parts)]


def _joined(fusion: _Fusion, siblings: Sequence[Layer]) -> Layer | None:
    parts = [layer for part in fusion.parts for layer in siblings if _is(layer, part)]
    if len(parts) != len(fusion.parts) or len({(part.k, part.scheme) for part in parts}) != 1:
        return None
    first = parts[0]
    if fusion is _QKV and _CROSS_ATTENTION.search(first.parent):
        return None
    return first._replace(
        name=f"{first.parent}.{fusion.name}",
        modules=tuple(part.name for part in parts),
        rows=tuple(run for part in parts for run in part.rows),
        bias=any(part.bias for part in parts),  # a part with none gets zeros
    )


def fused(layers: Sequence[Layer]) -> list[Layer]:
    found = []
    for siblings in by_parent(layers):
        for fusion in _FUSIONS:
            if joined := _joined(fusion, siblings):
                # It takes the place of its first part.
                kept = [each for each in siblings if each.name not in joined.modules[1:]]
                siblings = [joined if each.name == joined.modules[0] else each for each in kept]
        found += siblings
    return found
