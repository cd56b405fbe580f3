"""A strided copy, with an optional cast and padding."""

import copy as shallow
from collections.abc import Sequence
from typing import Any, NamedTuple

from cubinet.errors import ArgumentError
from cubinet.format.dtypes import FLOAT8, FLOATS, ITEMSIZE, copied_as, dtype_name
from cubinet.format.schema import MAX_RANK, RUN_RANK, Artifact, Axis, group_name
from cubinet.format.view import Access, View, power_of_two_in
from cubinet.ops.copy.axes import encoded, is_padded, merged_axes, runs, size
from cubinet.ops.copy.pad import pad_bits
from cubinet.ops.copy.ranker import CopyRanker
from cubinet.selection.device import Device
from cubinet.selection.problem import Arguments, Choice, Problem, Ranker, tensor_names

MAX_ELEMENTS = 2**38
_MOST_CHANNELS = 64
_LONGEST_RUN = 2**31 - 2**16
_DEVICE = View((0, 0, 0), (0, 0, 0), "uint8")


class Traits(NamedTuple):
    """For each schedule that suits the axes, how it would see the source and the destination."""

    dtypes: tuple[str, str]
    schedules: tuple[tuple[str, Access, Access], ...]


class CopyProblem(Problem):
    op = "copy"
    names = tensor_names("copy")
    traits: Traits

    def __init__(self, views: Sequence[Any], options: tuple[Any, ...], _: object = None) -> None:
        (out, source), (out_dtype, pad) = views, options
        self.views = [out, source]
        if source is None:
            raise ArgumentError("src must be a tensor")
        dtype = dtype_name(out_dtype) if out_dtype is not None else (out or source).dtype
        if dtype != source.dtype and (source.dtype not in FLOATS or dtype not in (*FLOATS, *FLOAT8)):
            allowed = f"{', '.join(FLOATS)} to those and to {', '.join(FLOAT8)}"
            raise ArgumentError(f"copy cannot cast {source.dtype} to {dtype}; it casts {allowed}")
        shape = out.shape if out else source.shape
        if shape != source.shape:
            if pad is None:
                raise ArgumentError(f"out has shape {shape} and src has {source.shape}; a larger out needs pad=")
            if len(shape) != len(source.shape) or any(map(int.__lt__, shape, source.shape)):
                raise ArgumentError(f"out has shape {shape}, which cannot hold src's {source.shape}")
        out = self.set_out(out, shape, dtype)
        bits = 0 if pad is None else pad_bits(float.fromhex(pad) if isinstance(pad, str) else pad, dtype)
        self.pad = int.from_bytes(
            bits.to_bytes(ITEMSIZE[dtype], "little") * (8 // ITEMSIZE[dtype]), "little", signed=True
        )
        self.is_empty = 0 in shape
        axes = merged_axes(source, out)
        if len(axes) > MAX_RANK and not self.is_empty:
            raise ArgumentError(
                f"the copy has {len(axes)} dimensions that cannot be merged, and the limit is {MAX_RANK}"
            )
        if size(axes) > MAX_ELEMENTS:
            raise ArgumentError(f"the copy has {size(axes)} elements, and the limit is {MAX_ELEMENTS}")
        self._addresses = source.alignment, out.alignment
        self._define(axes, copied_as(source.dtype, dtype))

    def _define(self, axes: list[Axis], dtypes: tuple[str, str]) -> None:
        self.axes, self.runs, self.group = axes, runs(axes), group_name("copy", *dtypes)
        self.sizes = sizes = ITEMSIZE[dtypes[0]], ITEMSIZE[dtypes[1]]
        self.vector = 16 // max(sizes)
        loose = [Access(dtype, 0, 0, ITEMSIZE[dtype], (1, 1)) for dtype in dtypes]
        in_rows = loose[1]._replace(row=sizes[1] * (axes[0].target_stride == sizes[1]))
        schedules = [("elements", loose[0], loose[1]), ("rows", loose[0], in_rows)]
        if self.runs:
            x, y, outer = self.runs
            if max(size(x), size(y)) <= _LONGEST_RUN and size(outer) * (size(x) + 15) * (size(y) + 15) < 2**39:
                source_x = size(x) - x[0].extent + x[0].source_extent
                reads = self.alignment(0, y + outer) * (x[0].source_stride == sizes[0])
                writes = self.alignment(1, x + outer) * (y[0].target_stride == sizes[1])
                source = loose[0]._replace(row=reads, multiple=(1, power_of_two_in(source_x)))
                schedules.append(
                    ("transpose", source, loose[1]._replace(column=writes, multiple=(power_of_two_in(size(y)), 1)))
                )
            schedules += [(name, loose[0], loose[1]) for name in ("deinterleave", "interleave") if self.planes(name)]
        self.traits = Traits(dtypes, tuple(schedules))

    def __str__(self) -> str:
        out, source = self.views
        return f"copy of {source} to {out}"

    def alignment(self, side: int, axes: Sequence[Axis]) -> int:
        """Of the source (0) or the destination (1), at any index along these axes."""
        bits = self._addresses[side]
        for axis in axes:
            bits |= axis[2 + side]
        return power_of_two_in(bits)

    def planes(self, schedule: str) -> tuple[Axis, Axis, list[Axis]] | None:
        """The channels, the positions and the other axes, if one side interleaves what the other holds in planes."""
        assert self.runs
        x, y = self.runs[0][0], self.runs[1][0]
        (channels, positions), side = ((y, x), 1) if schedule == "interleave" else ((x, y), 0)
        is_dense = (x.source_stride, y.target_stride) == self.sizes and positions[
            2 + side
        ] == channels.extent * self.sizes[side]
        outer = [axis for axis in self.axes if axis is not x and axis is not y]
        if not is_dense or channels.extent > _MOST_CHANNELS or is_padded(self.axes) or size(outer) > 2**30:
            return None
        return channels, positions, outer

    def refusals(self, artifact: Artifact) -> list[str]:
        for schedule, source, target in self.traits.schedules:
            if schedule == artifact.design.schedule:
                reasons = (
                    source.refusal("src", artifact.operands["src"]),
                    target.refusal("out", artifact.operands["out"]),
                )
                return [reason for reason in reasons if reason]
        return [f"the call's strides have nothing for it to {artifact.design.schedule}"]

    def ranker(self, artifacts: Sequence[Artifact], device: Device, *, batch_invariant: bool) -> Ranker:
        return CopyRanker(artifacts, device)

    def pieces(self, width: int) -> int:
        """Vectors of `width` that a row may touch: they are aligned in the destination, and the row may not be."""
        lead = 0 if self.alignment(1, self.axes[1:]) >= width * self.sizes[1] else width - 1
        return -(-(self.axes[0].extent + lead) // width)

    def plane_tiling(self, schedule: str, capacity: int) -> tuple[int, bool]:
        """Positions in each tile, and whether both sides can move whole vectors."""
        channels, positions, outer = self.planes(schedule)  # type: ignore[misc]
        planar = int(schedule == "deinterleave")
        alignments = [self.alignment(side, [*outer, channels] if side == planar else outer) for side in (0, 1)]
        is_aligned = positions.extent % self.vector == 0 and all(
            alignment >= self.vector * each for alignment, each in zip(alignments, self.sizes, strict=True)
        )
        step = 8 * self.vector if is_aligned and self.vector > 1 else 32
        return capacity // channels.extent // step * step, is_aligned

    def arguments(self, choice: Choice) -> Arguments:
        design, (inner, *outer) = choice.artifact.design, self.axes
        if design.schedule in ("rows", "elements"):
            pieces = self.pieces(self.vector if design.schedule == "rows" else 1)
            integers = [pieces, *inner, *encoded(outer, MAX_RANK - 1)]
        elif design.schedule == "transpose":
            x, y, outer = self.runs  # type: ignore[misc]
            integers = [*encoded(x, RUN_RANK), *encoded(y, RUN_RANK), *encoded(outer, MAX_RANK - 2)]
        else:
            channels, positions, outer = self.planes(design.schedule)  # type: ignore[misc]
            stride = channels.source_stride if design.schedule == "interleave" else channels.target_stride
            per_tile, is_aligned = self.plane_tiling(design.schedule, design.tile[0])
            integers = [
                channels.extent,
                stride,
                positions.extent,
                per_tile,
                int(is_aligned),
                *encoded(outer, MAX_RANK - 2),
            ]
        return Arguments([_DEVICE], [self.pad, *integers], (0, 1))

    def alternative(self) -> tuple[Problem, float] | None:
        """The same bytes as fewer, wider elements."""
        (inner, *outer), narrow = self.axes, self.sizes[0]
        if self.traits.dtypes[0] != self.traits.dtypes[1] or inner[2:] != self.sizes:
            return None
        lengths = power_of_two_in(narrow * (inner.extent | inner.source_extent))
        wide = min(8, lengths, self.alignment(0, outer), self.alignment(1, outer))
        if wide <= narrow:
            return None
        inner = Axis(inner.extent * narrow // wide, inner.source_extent * narrow // wide, wide, wide)
        other = shallow.copy(self)
        other._define(outer if inner[:2] == (1, 1) and outer else [inner, *outer], (f"uint{8 * wide}",) * 2)
        return other, 0

    def obstacle(self, arch: str) -> str | None:
        is_lacking = self.traits.dtypes[1] in FLOAT8 and arch in ("sm_80", "sm_86")
        return "casts to float8 need sm_89 or later" if is_lacking else None

    def manifest_entry(self) -> dict[str, Any]:
        out, source = self.views
        assert out and source
        return {"dtype": source.dtype} | ({"out_dtype": out.dtype} if out.dtype != source.dtype else {})
