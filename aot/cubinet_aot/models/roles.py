"""Finds attention and MLPs among a model's linear layers, by the usual names and by shapes that fit together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from cubinet_aot.models.layer import Layer, Role, Rows

_SPELLINGS = {
    Role.QUERY: ("q_proj", "q", "query", "q_lin", "wq", "to_q", "linear_q", "query_proj", "q_b_proj"),
    Role.KEY: ("k_proj", "k", "key", "k_lin", "wk", "to_k", "linear_k", "key_proj"),
    Role.VALUE: ("v_proj", "v", "value", "v_lin", "wv", "to_v", "linear_v", "value_proj"),
    Role.LATENT: ("kv_b_proj",),
    Role.GATE: ("gate_proj", "w1", "wi_0"),
    Role.UP: ("up_proj", "w3", "wi_1"),
}
_BY_NAME = {name: role for role, names in _SPELLINGS.items() for name in names}
_PACKED_QKV = ("qkv_proj", "qkv", "query_key_value", "c_attn", "Wqkv")
# A name counts only beside the others of its kind: a `key` alone may be anything.
_COMPANIES = (
    {Role.QUERY, Role.KEY, Role.VALUE},
    {Role.QUERY, Role.KEY},
    {Role.QUERY, Role.LATENT},
    {Role.GATE, Role.UP},
)


def by_parent(layers: Sequence[Layer]) -> list[list[Layer]]:
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.parent].append(layer)
    return list(groups.values())


def _is_open(layer: Layer) -> bool:
    return layer.roles == (Role.OTHER,)


def _named(siblings: Sequence[Layer]) -> Iterator[Layer]:
    present = {_BY_NAME.get(layer.leaf) for layer in siblings}
    roles = {role for company in _COMPANIES if company <= present for role in company}
    for layer in siblings:
        if _is_open(layer) and (role := _BY_NAME.get(layer.leaf)) in roles:
            yield layer.with_role(role)


def _are_near(one: Layer, other: Layer) -> bool:
    """In one module, or in two of one block, as BERT has them."""
    above, _, holder = one.parent.rpartition(".")
    return one.parent == other.parent or (not holder.isdigit() and above == other.parent.rpartition(".")[0])


def _output_of(first: Layer, width: int, siblings: Sequence[Layer], following: Layer | None) -> Layer | None:
    """The layer that takes the results of `first` back to its input's width. `width` is the likeliest K."""
    if first.roles == (Role.QUERY,) and (named := [each for each in siblings if each.leaf == "o_proj"]):
        return named[0]  # queries may come from a narrower vector, so shapes would not tell
    candidates = [*siblings, following] if following and _are_near(first, following) else siblings
    fitting = [each for each in candidates if _is_open(each) and each is not first and each.n == first.k]
    return min(fitting, key=lambda each: (each.parent != first.parent, each.k != width), default=None)


def _unpacked(layer: Layer, output: Layer) -> Layer:
    """The queries are as wide as attention's result, and the keys and values share the rest."""
    key_rows = (layer.n - output.k) // 2
    if key_rows <= 0:
        return layer
    query = Rows(Role.QUERY, layer.n - 2 * key_rows)
    return layer._replace(rows=(query, Rows(Role.KEY, key_rows), Rows(Role.VALUE, key_rows)))


def _outputs(siblings: Sequence[Layer], following: Layer | None) -> Iterator[Layer]:
    """Of attention and of gated MLPs. A packed QKV is told apart by its output, so that comes too."""
    for layer in siblings:
        is_packed = layer.leaf in _PACKED_QKV
        if not is_packed and layer.roles not in ((Role.QUERY,), (Role.GATE,)):
            continue
        if output := _output_of(layer, layer.k if is_packed else layer.n, siblings, following):
            yield output.with_role(Role.OUTPUT)
            if is_packed:
                yield _unpacked(layer, output)


def _mlp(first: Layer, second: Layer) -> list[Layer]:
    """The two with their roles, if one widens its input and the other takes that back."""
    widens = first.n > first.k or first.leaf == "gate_up_proj"
    if not (_is_open(first) and _is_open(second) and _are_near(first, second) and widens and second.n == first.k):
        return []
    if first.n == second.k:
        return [first.with_role(Role.UP), second.with_role(Role.OUTPUT)]
    if first.n == 2 * second.k:
        halves = Rows(Role.GATE, second.k), Rows(Role.UP, second.k)
        return [first._replace(rows=halves), second.with_role(Role.OUTPUT)]
    return []


def assigned(layers: Sequence[Layer]) -> list[Layer]:
    """The same layers, in the same order, with the roles that can be told."""
    found = {layer.name: layer for layer in layers}
    neighbours = list(pairwise(found))
    following = {name: found[after] for name, after in neighbours}
    for siblings in by_parent(layers):
        found |= {each.name: each for each in _named(siblings)}
    for siblings in by_parent([*found.values()]):
        after = following.get(siblings[-1].name)
        found |= {each.name: each for each in _outputs(siblings, after and found[after.name])}
    for first, second in neighbours:
        found |= {each.name: each for each in _mlp(found[first], found[second])}
    return list(found.values())
