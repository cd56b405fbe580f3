"""Runs artifacts on this machine's GPU against a reference, on random data and ragged shapes.

Every tensor lies within a larger buffer of poison, so a stray read shows in the result and a stray write in the guard.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cubinet import Artifact, Kernels
from cubinet.epilogue.built_in import is_users
from cubinet.format.dtypes import FLOAT8, FLOATS, INT8, ITEMSIZE
from cubinet.format.schema import SCALE_BLOCK, Operand, port_dtype
from cubinet.torch.reference import evaluate, scaled
from cubinet_aot.progress import Progress
from cubinet_aot.tune.samples import random
from cubinet_aot.verify.reference import mismatch

_POISON = 0xFF  # NaN in every float type
_BATCHES = 2


class Guarded:
    """A tensor with no more alignment than `operand` asks for, and poison around each of its lines."""

    def __init__(self, shape: Sequence[int], operand: Operand, data: torch.Tensor | None = None) -> None:
        size, (*batch, rows, columns) = ITEMSIZE[operand.dtype], shape
        step, gap = max(1, operand.alignment // size), 2 if operand.layout == "any" else 1
        lines, length = (columns, rows) if operand.layout == "column" else (rows, columns)
        pitch = (-(-length * gap // step) + 1 | 1) * step
        strides = ((lines + 1) * pitch, *((1, pitch) if operand.layout == "column" else (pitch, gap)))[-len(shape) :]
        self._bytes = torch.full(
            ((math.prod(batch) * (lines + 1) + 2) * pitch * size,), _POISON, dtype=torch.uint8, device="cuda"
        )
        self.tensor = self._bytes.view(getattr(torch, operand.dtype)).as_strided(shape, strides, pitch)
        self._bits = self.tensor.view(getattr(torch, f"int{8 * size}"))
        if data is not None:
            self._bits.copy_(data.view(self._bits.dtype))

    def take(self) -> torch.Tensor | None:
        """Its values, or None if something beside them was written. Poisons it again."""
        values = self._bits.clone().view(self.tensor.dtype)
        self._bits.fill_(-1)
        return values if bool((self._bytes == _POISON).all()) else None


def _rounded(extent: int, *multiples: int) -> int:
    return -(-extent // max(multiples)) * max(multiples)


def _input(
    shape: Sequence[int], operand: Operand, scale: float = 1.0, *, exact: bool = False, name: str = ""
) -> torch.Tensor:
    data = random(shape, operand.dtype)
    if name.startswith("scale_"):
        # Scales of like size, or the error that the largest multiplies would hide the others'.
        data = data.sign() * (0.5 + data.abs().clamp(max=1))
    if exact and operand.dtype in FLOATS:
        data = (data * 2).round() * 2.0 ** round(math.log2(scale / 2)) + 0.0
    elif scale != 1:
        data = data * scale
    return Guarded(shape, operand, data).tensor


def _gemm_call(artifact: Artifact, m: int, n: int, k: int) -> tuple[Any, ...]:
    """The operation, its arguments, the outputs by name, and what they should hold."""
    graph, (for_a, for_b, for_out) = artifact.epilogue, (artifact.operands[name] for name in ("a", "b", "out"))
    m, k = _rounded(m, for_a.multiple[0], for_out.multiple[0]), _rounded(k, for_a.multiple[1], for_b.multiple[0])
    width = _rounded(n, for_b.multiple[1], for_out.multiple[1])
    n = width * (2 if graph and graph.gated else 1)
    batch = () if artifact.grouped or artifact.block_scaled else (_BATCHES,)
    groups = (5,) if artifact.grouped else batch
    is_narrow = for_a.dtype in (*FLOAT8, *INT8)
    # A user's function may jump, so it gets values whose sums are exact.
    exact = is_users(graph)
    a = _input((*batch, m, k), for_a, exact=exact)
    b = _input((*groups, k, n), for_b, 1.0 if is_narrow else k**-0.5, exact=exact)
    outputs = {"out": Guarded((*batch, m, width), for_out)}
    kwargs: dict[str, Any] = {"out": outputs["out"].tensor}

    scales: list[Any] = [None, None]
    if artifact.block_scaled:
        blocks, loose = (-(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)), Operand("float32", "any", 4)
        scales = [_input((m, blocks[0]), loose), _input((*groups, *blocks), Operand("float32", "column", 4))]
    product = scaled(a, scales[0]) @ scaled(b, scales[1])
    if artifact.grouped:
        offsets = torch.tensor([m // 7, m // 7, m // 7 + 1, m * 3 // 4, m * 9 // 10], dtype=torch.int32, device="cuda")
        rows = torch.arange(m, device="cuda")
        own = torch.cat([product, torch.zeros_like(product[:1])])[torch.bucketize(rows, offsets, right=True), rows]
        return (
            "grouped_gemm",
            (a, b, offsets),
            kwargs | {"scale_a": scales[0], "scale_b": scales[1]},
            outputs,
            {"out": own},
        )

    operands: dict[str, Any] = {}
    for port in graph.ports if graph else ():
        extents = {"full": (m, width), "row": (1, width), "column": (m, 1)}.get(port.kind, (1, 1))
        dtype = port_dtype(port, for_a.dtype, for_out.dtype)
        operand = Operand(dtype, "row", 16 if m % 2 else ITEMSIZE[dtype])
        if port.kind in ("scalar", "choice"):
            operands[port.name] = port.options[m % len(port.options)] if port.options else 0.75
        elif port.source is None:
            small = 2.0**-10 if for_a.dtype in INT8 and port.name.startswith("scale_") else 1.0
            operands[port.name] = _input((*batch, *extents), operand, small, exact=exact, name=port.name)
        else:
            outputs[port.name] = Guarded((*batch, *extents), operand)
            operands[port.name] = outputs[port.name].tensor
    expected = evaluate(graph, product, operands) if graph else {"out": product}
    if artifact.block_scaled:
        return "scaled_gemm", (a, b, *scales, operands["bias"]), kwargs, outputs, expected
    if artifact.precision == "fast":
        args = a[0], b[0], operands["scale_a"][0], operands["scale_b"][0], operands["bias"][0]
        outputs = {"out": Guarded((m, width), for_out)}
        return (
            "scaled_gemm",
            args,
            {"out": outputs["out"].tensor, "fast_accumulate": True},
            outputs,
            {"out": expected["out"][0]},
        )
    kwargs |= {"accumulator": artifact.accumulator, "tf32": artifact.precision == "tf32"}
    return "gemm", (a, b), kwargs | {"epilogue": graph and graph.name, "operands": operands}, outputs, expected


def _gemm_faults(kernels: Kernels, artifact: Artifact) -> Iterator[str]:
    tile_m, tile_n, tile_k = artifact.design.tile
    # Small and deep, so that K is split; then more tiles than run at once, so that blocks loop.
    for m, n, k in ((tile_m + 5, tile_n + 13, 17 * tile_k + 3), (9 * tile_m + 2, 31 * tile_n + 9, 2 * tile_k + 21)):
        op, args, kwargs, outputs, expected = _gemm_call(artifact, m, n, k)
        plans = [plan for plan in kernels.plans(op, *args, **kwargs) if plan.artifact == artifact and not plan.repacks]
        if not plans:
            yield "it refuses a call that meets its own constraints"
        for plan in plans:
            plan(*args, **kwargs)
            for name, guarded in outputs.items():
                found = guarded.take()
                if fault := "it wrote outside" if found is None else mismatch(found, expected[name], artifact):
                    yield f"{name} at about {m} × {n} × {k} with {plan.schedule}: {fault}"
                    return


def _copy_faults(kernels: Kernels, artifact: Artifact) -> Iterator[str]:
    source, target, schedule = artifact.operands["src"], artifact.operands["out"], artifact.design.schedule
    for rows, columns in ((272, 528), (301, 517)):
        rows, columns = _rounded(rows, target.multiple[0]), _rounded(columns, source.multiple[1])
        shape = (
            _BATCHES,
            3 if schedule.endswith("interleave") else rows,
            columns * (33 if schedule.endswith("interleave") else 1),
        )
        if source.dtype == target.dtype:
            data = random((*shape[:2], shape[2] * ITEMSIZE[source.dtype]), "uint8").view(getattr(torch, source.dtype))
        else:
            data = random(shape, source.dtype)
        if schedule.endswith("interleave"):
            src = data.mT.contiguous().mT if schedule == "deinterleave" else data
            out = torch.empty(shape, dtype=getattr(torch, target.dtype), device="cuda")
            out, guarded = out if schedule == "deinterleave" else out.mT.contiguous().mT, None
        else:
            if schedule == "transpose" and target.layout == "any":
                target = Operand(target.dtype, "column", target.alignment)
            src, guarded = Guarded(shape, source, data).tensor, Guarded(shape, target)
            out = guarded.tensor
        kernels.plan("copy", src, out=out, artifact=artifact)(src, out=out)
        found, bits = guarded.take() if guarded else out, getattr(torch, f"int{8 * ITEMSIZE[target.dtype]}")
        if found is None or not torch.equal(found.view(bits), data.to(out.dtype).view(bits)):
            yield f"at {shape}: {'it wrote outside out' if found is None else 'the bits differ'}"


@torch.inference_mode()
def qualify(kernels: Kernels, artifact: Artifact) -> list[str]:
    """What is wrong with the artifact, in each schedule that it has."""
    faults = _copy_faults if artifact.op == "copy" else _gemm_faults
    return [f"{artifact.name}: {fault}" for fault in faults(kernels, artifact)]


def qualify_all(kernels: Kernels, progress: Progress) -> tuple[int, list[str]]:
    """How many artifacts this GPU ran, and their faults. A user's own kernel has no reference, and is left out."""
    artifacts, faults = kernels.find(arch=(device := kernels.device()), where=lambda each: not each.signature), []
    for count, artifact in enumerate(artifacts, 1):
        faults += qualify(kernels, artifact)
        progress(count, len(artifacts), artifact.name)
    return len(artifacts), faults if artifacts else [f"no artifact can run on this {device.name}"]
