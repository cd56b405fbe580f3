"""What a packed layer gives as its `weight`: a tensor with no memory, which is unpacked only when it is used."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubinet.torch import private
from cubinet.torch.operators import unpacked
from cubinet.torch.packing import pack

FORMAT, DTYPE = "float12", torch.bfloat16  # the one format that needs nothing but a layer's own weight


class Stored(NamedTuple):
    """A layer's packed weight."""

    data: Tensor
    form: str
    is_transposed: bool  # the layer has it as (K, N)

    @classmethod
    def of(cls, weight: Tensor, is_transposed: bool) -> Stored:
        with torch.inference_mode(False):  # or the bytes could be rewritten only in that mode
            data, form = pack(weight.detach().T if is_transposed else weight, FORMAT)
        return cls(data, str(form), is_transposed)

    def read(self) -> Tensor:
        values = unpacked(self.data, self.form, DTYPE)
        return values.T.contiguous() if self.is_transposed else values

    def write(self, weight: Tensor) -> None:
        """Into the same bytes, which a CUDA graph may hold. They stay as they were if `weight` is refused."""
        self.data.copy_(self.of(weight, self.is_transposed).data)


class PackedTensor(Tensor):
    """A packed weight, or a view of one. An operator gets its values, and if it writes them they are packed again."""

    stored: Stored
    _outline: Tensor  # a meta tensor that says which view it is

    @staticmethod
    def __new__(cls, stored: Stored, outline: Tensor) -> PackedTensor:
        with torch.inference_mode(False):  # a view must agree with its base in this, whenever each was made
            self = private.MAKE_WRAPPER()(
                cls,
                outline.shape,
                strides=outline.stride(),
                storage_offset=outline.storage_offset(),
                dtype=outline.dtype,
                device=stored.data.device,
            )
        self.stored, self._outline = stored, outline
        return self

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in operator.tags:
            raise RuntimeError(f"{operator} cannot reshape a packed weight; assign a new Parameter to its layer")
        if not operator.is_view:
            return _on_values(operator, args, kwargs)
        # Some, such as `to` and `reshape`, only may give a view.
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        base, *others = args
        if not isinstance(base, cls):
            return _on_values(operator, args, kwargs)
        outlines = operator(base._outline, *others, **kwargs)
        return private.MAP_LEAVES()(Tensor, lambda outline: cls(base.stored, outline), outlines)

    def _within(self, weight: Tensor) -> Tensor:
        """This view of the unpacked weight."""
        return weight.view(-1).view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """Torch's own would change only this object, and not the layer."""
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError("a packed weight keeps its shape, dtype and device; assign a new Parameter to its layer")
        self.copy_(values.detach())

    # These would read the memory that it does not have.
    def tolist(self) -> Any:
        return self.clone().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{FORMAT} {self.clone()!r}"


def _on_values(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    weights: dict[int, Tensor] = {}  # each is unpacked once, so that views of one still share memory

    def values_of(tensor: PackedTensor) -> Tensor:
        if (key := id(tensor.stored.data)) not in weights:
            weights[key] = tensor.stored.read()
        return tensor._within(weights[key])

    def write_back(tensor: PackedTensor) -> None:
        tensor.stored.write(weights[id(tensor.stored.data)])

    map_leaves = private.MAP_LEAVES()
    plain_args, plain_kwargs = map_leaves(PackedTensor, values_of, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    for position, parameter in enumerate(operator._schema.arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            map_leaves(PackedTensor, write_back, args[position] if position < len(args) else kwargs.get(parameter.name))
    return result
