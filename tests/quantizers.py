"""Quantises a weight, and stores it as GPTQ, AWQ and compressed-tensors do."""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Stored(NamedTuple):
    """A layer's tensors by their names, and the weight that they stand for."""

    tensors: dict[str, torch.Tensor]
    meaning: torch.Tensor


class Rounded(NamedTuple):
    codes: torch.Tensor  # (N, K), unsigned
    scales: torch.Tensor  # (N, groups)
    zeros: torch.Tensor
    groups: torch.Tensor  # each column's

    def stored(self, **tensors):
        meaning = (self.codes - self.zeros[:, self.groups]) * self.scales[:, self.groups].float()
        return Stored({name: each.contiguous() for name, each in tensors.items()}, meaning)


def rounded(weight, bits, group_size, symmetric, act_order):
    """Layers of one width share their order, as those with one input do."""
    n, k = weight.shape
    size = k if group_size in (None, -1) else group_size
    order = torch.randperm(k, generator=torch.Generator().manual_seed(k)) if act_order else torch.arange(k)
    groups = order.argsort() // size
    by_group = pad(weight[:, order], (0, -k % size)).view(n, -1, size)
    low, high = by_group.amin(2).clamp(max=0), by_group.amax(2).clamp(min=0)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / (2**bits - 1)).bfloat16()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(max=2**bits - 1)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return Rounded(codes.int(), scales, zeros.int(), groups.int())


def words(codes, bits, places=None):
    """Along the rows. `places` says which code goes in each place of a word, from the lowest."""
    count = 32 // bits
    by_word = pad(codes, (0, -codes.shape[1] % count)).unflatten(1, (-1, count))
    return sum(by_word[..., code] << bits * place for place, code in enumerate(places or range(count)))


def gptq(weight, bits=4, group_size=128, symmetric=True, act_order=False, v2=False):
    layer = rounded(weight, bits, group_size, symmetric, act_order)
    zeros = words(layer.zeros.T, bits)
    if not v2:
        zeros -= words(torch.ones_like(layer.zeros.T), bits)
    return layer.stored(qweight=words(layer.codes, bits).T, scales=layer.scales.T, qzeros=zeros, g_idx=layer.groups)


def awq(weight, group_size=128):
    layer = rounded(weight, 4, group_size, symmetric=False, act_order=False)
    codes, zeros = (words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (layer.codes, layer.zeros))
    return layer.stored(qweight=codes, scales=layer.scales.T, qzeros=zeros)


def compressed(weight, bits=4, group_size=128, symmetric=True, act_order=False):
    layer = rounded(weight, bits, group_size, symmetric, act_order)
    return layer.stored(
        weight_packed=words(layer.codes, bits),
        weight_scale=layer.scales,
        weight_shape=torch.tensor(weight.shape),
        **({} if symmetric else {"weight_zero_point": words(layer.zeros.T, bits).T}),
        **({"weight_g_idx": layer.groups} if act_order else {}),
    )


def mxfp4(weight):
    exponents = (weight.unflatten(1, (-1, 32)).abs().amax(2) / E2M1[-1]).log2().ceil()
    scales = exponents.exp2().repeat_interleave(32, 1)
    sizes = torch.bucketize(weight.abs() / scales, (E2M1[1:] + E2M1[:-1]) / 2)
    codes = sizes + 8 * (weight < 0)
    tensors = {"weight_packed": (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": (exponents + 127).byte()}
    return Stored(tensors, weight.sign() * E2M1[sizes] * scales)
