"""Each layer's shape on one of the GPUs that share it by tensor parallelism."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from cubinet.errors import ArgumentError
from cubinet_aot.models.layer import Layer, Role, Rows

_VOCABULARY_PADDING = 64  # as in vLLM and SGLang
_WIDENING = {Role.QUERY, Role.KEY, Role.VALUE, Role.LATENT, Role.GATE, Role.UP, Role.HEAD}


class _Axis(Enum):
    N = auto()
    K = auto()


class Shards(NamedTuple):
    """`assumed` are the layers that no plan splits but their roles do, and `whole` those that nothing splits."""

    layers: list[Layer]
    assumed: list[Layer]
    whole: list[Layer]


def _planned_axis(layer: Layer) -> _Axis | None:
    if "colwise" in layer.style:
        return _Axis.N
    return _Axis.K if "rowwise" in layer.style else None


def _usual_axis(layer: Layer) -> _Axis | None:
    """Engines split attention by heads and an MLP by its width, so that only the outputs need summing."""
    if layer.roles == (Role.OUTPUT,):
        return _Axis.K
    return _Axis.N if _WIDENING.issuperset(layer.roles) else None


def _engine_axis(layer: Layer) -> _Axis | None:
    if "gather" in layer.style and layer.leaf == "out_proj":
        return _Axis.K  # transformers runs this mixer whole on each GPU, and engines split it by heads
    return _planned_axis(layer) or _usual_axis(layer)


def _share(layer: Layer, count: int, unit: str, tp: int) -> int:
    if count % tp:
        raise ArgumentError(f"{layer.name} has {count} {unit}, which --tp {tp} does not divide")
    return count // tp


def _rows(layer: Layer, run: Rows, tp: int) -> int:
    if run.role is Role.HEAD:
        return -(-run.size // tp)
    head_dim = layer.head_dim
    if run.role not in (Role.QUERY, Role.KEY, Role.VALUE) or not head_dim or run.size % head_dim:
        return _share(layer, run.size, "outputs", tp)
    heads = run.size // head_dim
    if run.role is Role.QUERY:
        return _share(layer, heads, "attention heads", tp) * head_dim
    if heads % tp and tp % heads:
        raise ArgumentError(f"{layer.name} has {heads} KV heads, which --tp {tp} can neither split nor replicate")
    return max(1, heads // tp) * head_dim


def _split(layer: Layer, axis: _Axis | None, tp: int) -> Layer:
    if axis is _Axis.N:
        return layer._replace(rows=tuple(run._replace(size=_rows(layer, run, tp)) for run in layer.rows))
    if axis is _Axis.K:
        return layer._replace(k=_share(layer, layer.k, "inputs", tp))
    return layer


def _padded(layer: Layer, tp: int) -> Layer:
    if layer.roles != (Role.HEAD,):
        return layer
    step = math.lcm(_VOCABULARY_PADDING, tp)
    return layer._replace(rows=(Rows(Role.HEAD, -(-layer.n // step) * step),))


def _indivisible_towers(layers: Sequence[Layer], tp: int) -> set[str]:
    """An engine runs such a tower whole on each GPU, and still splits the language model."""
    towers = set()
    for layer in (each for each in layers if each.tower and not each.style):
        try:
            _split(layer, _usual_axis(layer), tp)
        except ArgumentError:
            towers.add(layer.tower)
    return towers


def in_an_engine(layers: Sequence[Layer], tp: int) -> Shards:
    """By the plan, and by their roles where it is silent. The vocabulary is padded."""
    whole_towers = _indivisible_towers(layers, tp)
    shards = Shards([], [], [])
    for layer in layers:
        axis = None if layer.tower in whole_towers else _engine_axis(layer)
        shards.layers.append(_split(_padded(layer, tp), axis, tp))
        if axis is None:
            shards.whole.append(layer)
        elif not layer.style and layer.roles != (Role.HEAD,):
            shards.assumed.append(layer)
    return shards


def in_transformers(layers: Sequence[Layer], tp: int) -> Shards:
    """By the plan alone. Transformers cannot split a model that has none, so that one goes by its roles."""
    has_plan = any(_planned_axis(layer) for layer in layers)
    axis_of = _planned_axis if has_plan else _usual_axis
    return Shards(
        layers=[_split(layer, axis_of(layer), tp) for layer in layers],
        assumed=[layer for layer in layers if axis_of(layer) and not has_plan and layer.roles != (Role.HEAD,)],
        whole=[layer for layer in layers if not axis_of(layer)],
    )
