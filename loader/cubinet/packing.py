"""Packed weights, as users hold them. Torch is imported only when one is made."""

from __future__ import annotations

import copy
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

from cubinet.ops.packed import Packed, form_of

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def _field(form: str, path: str) -> Any:
    return attrgetter(path)(form_of(form))


_field._dynamo_marked_constant = True  # type: ignore[attr-defined]  # Dynamo cannot trace the form's decoder


class PackedWeight(Packed["Tensor"]):
    """A weight in fewer than 16 bits, which `linear` and `gated_linear` take. `pack_weight` makes one.

    Attributes:
        data: its bytes. Their layout is private, and may differ in another release, so never save them.
        form: text that says what they are. `PackedWeight(data, form)` joins the two again, for a module that keeps
            `data` as a buffer.
    """

    @property
    def format(self) -> str:
        return _field(self.form, "packing.format")

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values that were packed."""
        return _field(self.form, "shape")

    @property
    def gated(self) -> bool:
        return _field(self.form, "gated")

    @property
    def nbytes(self) -> int:
        """The memory that it takes, with scales and padding."""
        return self.data.numel()

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str | int) -> PackedWeight:
        """The same weight on that device."""
        return PackedWeight(self.data.to(device=device), self.form)

    def unpack(self) -> Tensor:
        """The weights in float32, in their first shape and order."""
        import torch

        from cubinet.torch.operators import unpacked

        return unpacked(self.data, self.form, torch.float32)

    def __repr__(self) -> str:
        return f"PackedWeight({self.format}, shape={self.shape}, gated={self.gated}, device={self.device})"

    def __copy__(self) -> PackedWeight:
        return PackedWeight(self.data, self.form)

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeight:
        return PackedWeight(copy.deepcopy(self.data, memo), self.form)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a packed weight's layout is private, so it cannot be saved: save what it was packed from")


def pack_weight(
    values: Tensor,
    format: str,
    *,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    gated: bool = False,
    group_size: int | None = None,
) -> PackedWeight:
    """Lay a weight out for the kernels, on the device that it is on. It compiles nothing, and changes no argument.

    Args:
        values: (N, K) or (E, N, K), with one element for each weight.
        format: "int4" and "mxfp4" take uint8 codes from 0 to 15. "int8" and "float8_e4m3fn" take that dtype.
            "float12" takes bfloat16.
        scales: (N, K/G), rounded up, for groups of 32, 64 or 128, or (N, 1) for rows. FP8 also takes one for each
            block of 128 × 128. "mxfp4" takes float8_e8m0fnu in groups of 32, and "float12" none.
        zeros: the zero points of "int4", shaped as `scales`. Without them each is 8.
        gated: says that the rows are a gate's and then an up projection's. `gated_linear` needs that, and
            `linear` takes either.
        group_size: G, where the shape of `scales` leaves it open: two scales for K = 192 may be for groups of 96.
            Without it, one scale for each row means rows, even where K is itself a group size.

    Returns:
        The packed weight. Each weight is `(value - zero) * scale`.

    Raises:
        ArgumentError: a shape, a dtype or a group size does not suit the format, or a value is out of its range.

    Example:
        weight = cubinet.pack_weight(codes, "int4", scales=scales)
        y = kernels.linear(x, weight)
    """
    from cubinet.torch.packing import pack

    data, form = pack(values, format, scales, zeros, gated=bool(gated), group_size=group_size)
    return PackedWeight(data, str(form))
