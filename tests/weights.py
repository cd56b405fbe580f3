"""Arguments for `pack_weight`, and what they mean, worked out with none of Cubinet's code."""

from typing import NamedTuple

import torch

import cubinet

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
# Each format's group sizes, the usual first. None is a whole row.
GROUP_SIZES = {
    "int4": (128, 64, 32, None),
    "int8": (None, 128, 64, 32),
    "float8_e4m3fn": (None, 128, 64, 32),
    "mxfp4": (32,),
    "float12": (None,),
}
PACKINGS = [(format, size) for format, sizes in GROUP_SIZES.items() for size in sizes]


class Sample(NamedTuple):
    arguments: dict

    def pack(self, **changes):
        return cubinet.pack_weight(**self.arguments | changes)

    @property
    def truth(self):
        """In float64."""
        values, scales, zeros = map(self.arguments.get, ("values", "scales", "zeros"))
        format, size = self.arguments["format"], self.arguments["group_size"]
        k = values.shape[-1]

        def spread(by_group):
            return by_group.double().repeat_interleave(size or k, -1)[..., :k]

        if format == "mxfp4":
            return values.new_tensor(E2M1, dtype=torch.float64)[values.long()] * spread(scales.float())
        if format == "int4":
            return (values.double() - (8 if zeros is None else spread(zeros))) * spread(scales)
        return values.double() if scales is None else values.double() * spread(scales)


def sample(format, shape, device, group_size="usual"):
    """Weights are at most 4 and multiples of 2 ** -9, so float32 sums of a few thousand by small integers are exact."""
    size = GROUP_SIZES[format][0] if group_size == "usual" else group_size
    *rows, k = shape
    groups = (*rows, -(-k // (size or k)))

    def integers(first, last, shape=shape):
        return torch.randint(first, last + 1, shape, device=device)

    def powers(first, last):
        return (1 << integers(0, last - first, groups)) * 2.0**first

    if format == "int4":
        zeros = integers(0, 16, groups).byte()
        arguments = {"values": integers(0, 15).byte(), "scales": powers(-5, -2).half(), "zeros": zeros}
    elif format == "int8":
        arguments = {"values": integers(-128, 127).char(), "scales": powers(-9, -6)}
    elif format == "float8_e4m3fn":
        arguments = {"values": integers(-16, 16).to(torch.float8_e4m3fn), "scales": powers(-6, -3).bfloat16()}
    elif format == "mxfp4":
        arguments = {"values": integers(0, 15).byte(), "scales": powers(-4, -1).to(torch.float8_e8m0fnu)}
    else:
        arguments = {"values": (integers(-255, 255) * powers(-9, -7)).bfloat16()}
    return Sample(arguments | {"format": format, "group_size": size})
