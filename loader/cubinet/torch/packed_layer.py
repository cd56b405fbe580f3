"""Lets a linear layer hold its weight packed, while the rest of torch still finds an ordinary one."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cubinet.errors import ArgumentError
from cubinet.ops.packed import form_of
from cubinet.torch.packed_tensor import DTYPE, PackedTensor, Stored

_BUFFER = "_cubinet_packed"


class PackedLayer(Module):
    """Mixed into a layer's class. The bytes are a buffer, so torch moves, copies and traces them as any other."""

    _cubinet_unpacked: type[Module]  # the class without this mixin
    _cubinet_form: str
    _cubinet_is_transposed: bool

    @classmethod
    def adopt(cls, layer: Any, stored: Stored) -> None:
        """Put `stored` in the place of the layer's own weight."""
        del layer.weight
        layer.register_buffer(_BUFFER, stored.data, persistent=False)
        layer._cubinet_form, layer._cubinet_is_transposed = stored.form, stored.is_transposed
        layer.__class__ = cls

    def _give_up(self, weight: Parameter | None) -> None:
        """The inverse, with this weight."""
        for name in (_BUFFER, "_cubinet_form", "_cubinet_is_transposed"):
            delattr(self, name)
        self.__class__ = self._cubinet_unpacked  # type: ignore[assignment]
        self.register_parameter("weight", weight)

    @property
    def _stored(self) -> Stored:
        return Stored(getattr(self, _BUFFER), self._cubinet_form, self._cubinet_is_transposed)

    @property
    def weight(self) -> Tensor:
        stored = self._stored
        if torch.compiler.is_compiling():
            return stored.read()  # the compiler drops this if only the dtype or the shape is wanted
        shape = form_of(stored.form).shape
        return PackedTensor(
            stored, torch.empty(shape[:: -1 if stored.is_transposed else 1], dtype=DTYPE, device="meta")
        )

    def __setattr__(self, name: str, value: Any) -> None:
        """A new weight is kept as it is given, since it may be meant to be tied to another or to be trained."""
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, PackedTensor) and value.stored.data is self._stored.data:
            self.weight.data = value  # as in `layer.weight *= 2`
        elif isinstance(value, Parameter | None):
            self._give_up(value)
        else:
            raise TypeError(f"a packed layer's weight can only be replaced by a Parameter, not {type(value).__name__}")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `half`, `cuda` and the like. The bytes can be moved, but not cast."""
        stored = self._stored
        if any(fn(stored.data.new_empty(0, dtype=dtype)).dtype != dtype for dtype in (DTYPE, stored.data.dtype)):
            self._give_up(Parameter(stored.read(), requires_grad=False))
            return self._apply(fn, recurse)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self._stored.read()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """With the weight among the parameters for a moment, torch checks its key and shape and copies into it."""
        own_class, is_transposed = type(self), self._cubinet_is_transposed
        self._parameters["weight"] = Parameter(self.weight, requires_grad=False)
        try:
            super()._load_from_state_dict(state_dict, *args, **kwargs)
        finally:
            if isinstance(self, PackedLayer):
                del self._parameters["weight"]
        if not isinstance(self, PackedLayer):  # `assign=True` replaced it
            with suppress(ArgumentError):  # and one that cannot be packed, such as a float16, stays as it is
                own_class.adopt(self, Stored.of(self.weight, is_transposed))
