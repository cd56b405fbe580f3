"""Calls that put a copy artifact through its paces: random bits, ragged shapes and the least alignment it takes."""

from collections.abc import Iterator

import torch

from cubinet import Artifact
from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import Operand
from cubinet_aot.verify.guarded import Exercise, Guarded, rounded_up
from cubinet_aot.verify.samples import random

_BATCHES, _CHANNELS = 2, 3


def exercises(artifact: Artifact) -> Iterator[Exercise]:
    source, target, schedule = artifact.operands["src"], artifact.operands["out"], artifact.design.schedule
    has_channels = schedule in ("interleave", "deinterleave")
    if schedule == "transpose" and target.layout == "any":
        target = Operand(target.dtype, "column", target.alignment)
    for rows, columns in ((272, 528), (301, 517)):
        rows, columns = rounded_up(rows, target.multiple[0]), rounded_up(columns, source.multiple[1])
        if has_channels:
            rows, columns = _CHANNELS, 33 * columns
        shape = _BATCHES, rows, columns
        if source.dtype == target.dtype:
            data = random((_BATCHES, rows, columns * ITEMSIZE[source.dtype]), "uint8").view(
                getattr(torch, source.dtype)
            )
        else:
            data = random(shape, source.dtype)

        if not has_channels:
            guarded = Guarded(shape, target)
            yield Exercise("copy", [Guarded(shape, source, data).tensor], {"out": guarded.tensor}, {"out": guarded})
            continue
        # Both sides must be dense, which leaves no room for poison between their lines.
        planes = torch.empty(shape, dtype=getattr(torch, target.dtype), device="cuda")
        if schedule == "interleave":
            yield Exercise("copy", [data], {"out": planes.mT.contiguous().mT}, {})
        else:
            yield Exercise("copy", [data.mT.contiguous().mT], {"out": planes}, {})
