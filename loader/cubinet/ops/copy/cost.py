"""Estimates how long a copy takes: the longer of moving its sectors and issuing its instructions. Times are in µs."""

from typing import TYPE_CHECKING, NamedTuple

from cubinet.format.schema import SECTOR, Artifact
from cubinet.ops.copy.axes import size
from cubinet.selection.device import Device

if TYPE_CHECKING:
    from cubinet.ops.copy.problem import CopyProblem

_LAUNCH = 1.5
_INSTRUCTIONS = 128 * 1200  # by one multiprocessor in a µs, counting each thread's
_DEPENDENT_INSTRUCTION = 0.003
_UNHIDDEN = 0.1  # of the shorter of moving and issuing
_TILE_SETUP = 45  # instructions for each thread of a transpose to find its tile


class _Work(NamedTuple):
    """What a kernel does for a whole copy."""

    traffic: float  # bytes
    instructions: float  # of all threads
    slots: int  # elements, counting those that only fill up a vector or a tile
    slots_per_block: int
    waits: float  # for loads that a thread cannot overlap


def cost(problem: "CopyProblem", artifact: Artifact, device: Device) -> float:
    """The time that `artifact`, which must be able to serve `problem`, would take."""
    design = artifact.design
    traffic, instructions, slots, slots_per_block, waits = _WORK[design.schedule](problem, artifact)
    issuing = instructions / (_INSTRUCTIONS * device.multiprocessors)
    moving = traffic / device.bandwidth
    longer, shorter = (moving, issuing) if moving > issuing else (issuing, moving)
    # However small the copy, it lasts as long as one thread's work.
    one_thread = instructions / slots * slots_per_block / (32 * design.warps) * _DEPENDENT_INSTRUCTION
    return _LAUNCH + waits + one_thread + longer + _UNHIDDEN * shorter


def _bytes_moved(run: int, stride: int, element: int) -> float:
    """For each element of that size, when `run` of them are accessed together, `stride` bytes apart."""
    # Past two sectors, a wider gap wastes no more.
    span = run * min(max(stride, element), 2 * SECTOR)
    return (max(span, SECTOR) + SECTOR / 4) / run


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _along_rows(problem: "CopyProblem", artifact: Artifact) -> _Work:
    """Each thread moves pieces of a row: vectors, or single elements."""
    design, axes = artifact.design, problem.axes
    source_size, target_size = problem.sizes
    row, elements, slots_per_block = axes[0], size(axes), design.tile[0]
    width = problem.vector if design.schedule == "rows" else 1
    pieces = problem.pieces(width)

    run = min(row.extent, slots_per_block)
    read = _bytes_moved(run, row.source_stride, source_size)
    written = _bytes_moved(run, row.target_stride, target_size)
    traffic = elements * (read + written)

    per_piece = 16.0 + 10 * len(axes)  # each axis takes a division
    waits = 0.0
    if width > 1:
        is_gathered = row.source_stride != source_size  # then a vector is loaded element by element
        is_ragged = pieces * width != row.extent  # and so are a row's ends, which slow their whole warps
        per_piece += 15 + 4 * width * is_gathered + 10 * width * is_ragged * min(1, 64 / pieces)
        waits = 0.4 * is_gathered + 1.0 * is_ragged
        traffic *= 1.15 if is_gathered else 1
    else:
        traffic *= 1 + 0.6 / source_size  # narrow loads keep few bytes in flight
    all_pieces = elements // row.extent * pieces
    return _Work(traffic, all_pieces * per_piece, all_pieces * width, slots_per_block, waits)


def _through_tiles(problem: "CopyProblem", artifact: Artifact) -> _Work:
    """Each block reads a tile along x into shared memory, and writes it along y."""
    assert problem.runs
    x, y, outer = problem.runs
    design, vector = artifact.design, problem.vector
    source_size, target_size = problem.sizes
    tile_y, tile_x = design.tile
    extent_x, extent_y, planes = size(x), size(y), size(outer)

    read = _bytes_moved(min(extent_x, tile_x), x[0].source_stride, source_size)
    written = _bytes_moved(min(extent_y, tile_y), y[0].target_stride, target_size)
    traffic = extent_x * extent_y * planes * (read + written)

    if artifact.family == "shear":
        # Each column is shifted to start on a sector, so no store splits one, and a tile reads a sector's worth more.
        extent_y += SECTOR // target_size - 1
        per_vector = 80 if artifact.operands["src"].alignment == 16 else 120
        per_slot = (2.5 + per_vector / vector) * (1 + SECTOR / (target_size * tile_y))
    else:
        splits_sectors = any(axis.target_stride % SECTOR for axis in x + outer)
        if artifact.operands["out"].layout == "any":  # element by element
            traffic *= 1.05 + 0.1 * splits_sectors
            per_slot = 25 + 512 / tile_x
        else:
            traffic *= 1 + 0.16 * splits_sectors
            per_slot = 1.2 + 60 / vector

    slots = _rounded_up(extent_x, tile_x) * _rounded_up(extent_y, tile_y) * planes
    slots_per_block = tile_x * tile_y
    threads = slots // slots_per_block * 32 * design.warps
    return _Work(traffic, slots * per_slot + threads * _TILE_SETUP, slots, slots_per_block, 0.0)


def _between_planes(problem: "CopyProblem", artifact: Artifact) -> _Work:
    """Each block moves all channels of some positions, which one side interleaves and the other holds in planes."""
    design = artifact.design
    planes = problem.planes(design.schedule)
    assert planes
    _, positions, outer = planes
    source_size, target_size = problem.sizes
    slots_per_block = design.tile[0]
    positions_per_tile, is_aligned = problem.plane_tiling(design.schedule, slots_per_block)

    run = min(positions_per_tile, positions.extent)
    read = _bytes_moved(run, source_size, source_size)
    written = _bytes_moved(run, target_size, target_size)
    traffic = size(problem.axes) * (read + written) * (1.03 if is_aligned else 1.25)

    blocks = -(-positions.extent // positions_per_tile) * size(outer)
    slots = blocks * slots_per_block
    per_slot = 5 + 50 / problem.vector if is_aligned else 35
    return _Work(traffic, slots * per_slot, slots, slots_per_block, 0.0)


_WORK = {
    "rows": _along_rows,
    "elements": _along_rows,
    "transpose": _through_tiles,
    "interleave": _between_planes,
    "deinterleave": _between_planes,
}
