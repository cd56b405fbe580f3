"""Estimates how long a copy takes: the longer of moving its sectors and issuing its instructions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cubinet.format.schema import SECTOR, Artifact, Axis
from cubinet.ops.copy.axes import size
from cubinet.selection.device import Device

if TYPE_CHECKING:
    from cubinet.ops.copy.problem import CopyProblem

_LAUNCH = 1.5  # µs
_INSTRUCTIONS = 128 * 1200  # by one multiprocessor in a µs, counting each thread's
_DEPENDENT_INSTRUCTION = 0.003  # µs


def _waste(run: float, stride: int, element: int) -> float:
    """Bytes of traffic for each useful one, when `run` elements are accessed together, `stride` bytes apart."""
    span = run * min(max(stride, element), 2 * SECTOR)
    return (max(span, SECTOR) + SECTOR / 4) / (run * element)


def _traffic(problem: "CopyProblem", reads: tuple[float, int], writes: tuple[float, int]) -> float:
    source, target = problem.sizes
    return size(problem.axes) * (source * _waste(*reads, source) + target * _waste(*writes, target))


def _rounded_up(axes: Sequence[Axis], step: int) -> int:
    return -(-size(axes) // step) * step


def cost(problem: "CopyProblem", artifact: Artifact, device: Device) -> float:
    design, axes, (source, target), vector = artifact.design, problem.axes, problem.sizes, problem.vector
    inner, elements, waits = axes[0], size(axes), 0.0
    if design.schedule in ("rows", "elements"):
        width = vector if design.schedule == "rows" else 1
        run, pieces = min(inner.extent, design.tile[0]), problem.pieces(width)
        traffic = _traffic(problem, (run, inner.source_stride), (run, inner.target_stride))
        per_piece = 16.0 + 10 * len(axes)
        if width > 1:
            is_gathered = inner.source_stride != source
            is_ragged = pieces * width != inner.extent
            per_piece += 15 + 4 * width * is_gathered + 10 * width * is_ragged * min(1, 64 / pieces)
            waits = 0.4 * is_gathered + 1.0 * is_ragged
            traffic *= 1.15 if is_gathered else 1
        else:
            traffic *= 1 + 0.6 / source
        slots = elements // inner.extent * pieces * width
        instructions, per_block = slots // width * per_piece, design.tile[0]
    elif design.schedule == "transpose":
        x, y, outer = problem.runs  # type: ignore[misc]
        (tile_y, tile_x), is_sheared = design.tile, artifact.family == "shear"
        reads, writes = (min(size(x), tile_x), x[0].source_stride), (min(size(y), tile_y), y[0].target_stride)
        height = -(-(size(y) + is_sheared * (SECTOR // target - 1)) // tile_y) * tile_y
        slots, per_block = _rounded_up(x, tile_x) * height * size(outer), tile_x * tile_y
        splits_sectors = any(axis.target_stride % SECTOR for axis in x + outer)
        if is_sheared:
            per_vector = 80 if artifact.operands["src"].alignment == 16 else 120
            slowdown, per_element = 1.0, (2.5 + per_vector / vector) * (1 + SECTOR / (target * tile_y))
        elif artifact.operands["out"].layout != "any":
            slowdown, per_element = 1 + 0.16 * splits_sectors, 1.2 + 60 / vector
        else:
            slowdown, per_element = 1.05 + 0.1 * splits_sectors, 25 + 512 / tile_x
        traffic = _traffic(problem, reads, writes) * slowdown
        instructions = slots * per_element + slots // per_block * 32 * design.warps * 45
    else:
        _, positions, outer = problem.planes(design.schedule)  # type: ignore[misc]
        per_tile, is_aligned = problem.plane_tiling(design.schedule, per_block := design.tile[0])
        run = min(per_tile, positions.extent)
        slots = _rounded_up([positions], per_tile) // per_tile * per_block * size(outer)
        traffic = _traffic(problem, (run, source), (run, target)) * (1.03 if is_aligned else 1.25)
        instructions = slots * (5 + 50 / vector if is_aligned else 35)
    issue, moving = instructions / (_INSTRUCTIONS * device.multiprocessors), traffic / device.bandwidth
    # However small the copy, it lasts as long as one thread's work.
    one_thread = instructions / slots * per_block / (32 * design.warps) * _DEPENDENT_INSTRUCTION
    return _LAUNCH + waits + one_thread + max(moving, issue) + 0.1 * min(moving, issue)
