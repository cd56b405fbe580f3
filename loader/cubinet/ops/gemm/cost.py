"""Estimates how long a GEMM takes, from an artifact's metadata and a device's description. Times are in µs.

The main loop is bound by the slowest of the tensor cores, the path into each multiprocessor, L2 and memory. A *step*
is one pass of that loop, over one tile of K. A *wave* is as many tiles as the device has room for at one block on each
multiprocessor. A *band* is CUTLASS's raster group: the rows of tiles that are swept together so that they share L2.

`floor` and `cost` run many times for each new shape, so they spell ⌈a / b⌉ as `-(-a // b)` to save a call.
"""

from math import isqrt
from typing import TYPE_CHECKING, NamedTuple

from cubinet.format.dtypes import BITS, FLOAT8
from cubinet.format.schema import SCALE_BLOCK, Artifact, Packing
from cubinet.selection.device import Device

if TYPE_CHECKING:
    from cubinet.format.weights.layout import Layout

BAND_ROWS = 2048  # of the result, in one raster group

# Of a multiprocessor.
_SHARED_MEMORY = 228 * 1024
_RESERVED_SHARED_MEMORY = 1024  # by the driver, for each block
_REGISTERS = 65536
_CACHE_LINE = 128  # bytes
_WGMMA_ROWS = 64
_CELL_WEIGHTS = 64 * 128  # in a cell of a packed matrix
# By cluster size: the share of the multiprocessors that clusters can fill, since none may span two GPCs.
_USABLE = {1: 1.0, 2: 1.0, 3: 0.9, 4: 0.91, 6: 0.73, 8: 0.85}

# Estimates that are not part of the fit.
_MMA_SYNC_RATE = 1.9e6  # the most that a multiprocessor reaches without its generation's own instructions
_FMA_RATE = 0.15e6
_LOAD = 6e-5  # for each load that a thread issues itself
_SCATTERED_LOAD = 3e-4  # for each element, where a warp's lanes all read different lines
_DRIFT_STEPS = 2000  # after which half of the drift has set in


class Constants(NamedTuple):
    """Least-squares fit on an H100, checked on an H200. `benchmarks.fit` makes one. Rates are for each µs."""

    # Around the main loop.
    launch: float = 1.75
    busy_setup: float = 0.23  # more, if the blocks take over half of the room that there is for them
    lone_setup: float = 0.19  # more, if none can start beside those of the kernel before
    # The arithmetic of a step.
    tensor_cores: float = 1.01  # times the time at the device's rate
    fma_rate: float = 1.75e5  # float32 multiply-adds in a multiprocessor
    fma_reads: float = 1.7  # reading the weights costs as much as this many more rows
    shared_rate: float = 3.1e5  # bytes through a multiprocessor's shared memory
    lone_step: float = 0.0167  # for each stage, if no other warpgroup fills the gaps
    promotion: float = 1.03e-6  # of FP8 sums to float32: for each accumulator, in each 128 of K
    lone_promotion: float = 0.0224  # in each 128 of K, if no other warpgroup fills the gaps
    block_scales: float = 0.021  # in each 128 of K
    # Packed weights, for each 64 × 128 of them. These are estimates, and have not been fitted.
    widening: float = 0.0065  # for each unit of the format's `widening_cost`
    narrow_row: float = 0.002  # for each row of A, by `mma.sync`
    unhidden: float = 0.9  # the share of the widening that WGMMA does not run under
    scaling_row: float = 3.5e-4  # for each row of A and each group, to add WGMMA's scaled sums
    lone_narrow: float = 0.015  # more, if no other warp fills the gaps
    lone_wide: float = 0.06
    # The pipeline that feeds it.
    intake_rate: float = 2.14e5  # bytes into a multiprocessor
    shared_intake_rate: float = 1.64e5  # the same for a block, if another may run beside it
    latency: float = 0.744  # of a load from memory
    held_stages: float = 0.37  # those that are full and wait to be read, and so have no load in flight
    # L2.
    l2_rate: float = 4.7e4  # bytes to each multiprocessor
    neighbours: float = 14.3  # multiprocessors that can share a read of L2
    close_neighbours: float = 7.57  # those of them whose blocks are consecutive
    closeness: float = 0.35  # how much of the sharing is among those
    # Memory.
    memory: float = 1.01  # times the time at the device's bandwidth
    write: float = 0.729  # times the cost of a read
    reread: float = 0.21  # of B from memory, for each further row of clusters, up to four
    band_reread: float = 0.294  # the same, for each raster group
    saturation: float = 0.392  # the share of the multiprocessors that it takes to fill the memory's bandwidth
    # Waves.
    idle_gain: float = 0.238  # a part-filled wave runs at higher clocks
    drift: float = 0.193  # lost in a long run, as blocks outside clusters fall out of step and stop sharing L2
    ragged: float = 0.582  # rows of tiles that a group takes beyond its size, if routing is uneven
    # The end of a tile. The first six are for each result.
    store: float = 2.76e-5
    direct_store: float = 4.12e-5
    transposed_store: float = 4.26e-5
    staged_store: float = 5.18e-5
    part_line: float = 8.39e-6  # more, in the main loop's time, if stores fill only part of a line
    epilogue: float = 2.71e-5
    tile: float = 0.143  # for a persistent block to move to its next tile
    pingpong_tail: float = 1.33  # times the last tile's end, which one warpgroup has to itself
    # Clusters.
    split: float = 0.19  # to add up a tile that is split along K
    exchange: float = 6.63e-5  # more, for each of its accumulators
    cluster: float = 0.0477  # for each further block in a cluster
    blend: float = 4.38  # the norm that joins the bounds: the lower, the less they overlap


CONSTANTS = Constants()
# Fitted apart. A group's tiles run side by side, so more of B's rereads hit L2.
GROUPED_CONSTANTS = Constants(launch=2.53, l2_rate=3.6e4, write=1.27, reread=0.13, store=4.46e-5, cluster=0, blend=5.73)
PACKED_CONSTANTS = Constants()  # `benchmarks.fit` fits these apart too; until then they are the dense ones


def _layout(packing: Packing) -> "Layout":
    from cubinet.format.weights.layout import Layout  # a process with no packed weight is spared the import

    return Layout(packing)


class _Step(NamedTuple):
    busy: float  # what it takes of the multiprocessor, which blocks that run side by side must share
    latency: float  # how long a block waits for a stage, during which others may run


class Profile:
    """What is known of an artifact's speed before the problem is. `m`, `n` and `k` are its tile."""

    def __init__(self, artifact: Artifact, device: Device, constants: Constants, *, k_major: tuple[bool, bool]) -> None:
        """`k_major` says whether the call's A and B are contiguous along K."""
        design, operands, c = artifact.design, artifact.operands, constants
        self.artifact, self.device, self.constants = artifact, device, constants
        self.m, self.n, self.k = design.tile
        # Bytes for each element, which may be a fraction.
        self.a_size = BITS[operands["a"].dtype] / 8
        self.b_size = BITS[operands["b"].dtype] / 8
        self.out_size = BITS[operands["out"].dtype] / 8
        if artifact.weights:
            self.b_size = _layout(artifact.weights).cell_bytes / _CELL_WEIGHTS

        self.is_pingpong = design.schedule == "pingpong"
        self.is_persistent = self.is_pingpong or design.schedule == "cooperative"
        self.max_cluster = design.cluster if self.is_persistent else (1, 1, 1)
        self.sweeps_m = design.swap and not artifact.grouped  # otherwise a raster group sweeps along N
        self.occupancy = self._occupancy()
        # By their size: how many clusters run at once, at one block for each multiprocessor.
        self.slots = {size: max(1, int(device.multiprocessors * share) // size) for size, share in _USABLE.items()}

        if artifact.weights:
            self.step, self.step_latency = self._packed_step(_layout(artifact.weights))
        elif design.schedule == "tiled":
            self.step, self.step_latency = self._warp_step(k_major)
        else:
            self.step, self.step_latency = self._tma_step()

        results = self.m * self.n
        has_epilogue = artifact.epilogue is not None
        stores_part_lines = design.store == "tma" and design.fragment[1] * self.out_size < _CACHE_LINE
        self.finish = results * (self._store_time() + c.epilogue * has_epilogue)
        self.drag = results * c.part_line * stores_part_lines
        self.exchange = c.split + c.exchange * self.m * self.n
        # In ping-pong, one warpgroup's main loop hides the other's end, except after the last tile.
        self.between_tiles = 0.0 if self.is_pingpong else c.tile + self.finish
        last_finish = self.finish * c.pingpong_tail if self.is_pingpong else self.finish
        self.outside_loop = last_finish + c.lone_setup * (self.occupancy == 1)

    def _occupancy(self) -> int:
        """The blocks that fit on one multiprocessor."""
        resources = self.artifact.resources
        warps = self.artifact.design.warps + self.is_persistent  # with the producer
        by_registers = _REGISTERS // max(1, resources.registers * 32 * warps)
        by_shared_memory = _SHARED_MEMORY // (resources.shared_memory + _RESERVED_SHARED_MEMORY)
        return max(1, min(by_shared_memory, by_registers))

    def _stage_bytes(self) -> float:
        return (self.m * self.a_size + self.n * self.b_size) * self.k

    def _tensor_work(self) -> float:
        """Of a step, in 16-bit multiply-adds. The narrower operand is widened, so the wider one sets the rate."""
        return self.m * self.n * self.k * max(self.a_size, self.b_size) / 2

    def _warp_step(self, k_major: tuple[bool, bool]) -> _Step:
        """Of a kernel whose warps load their own tiles, and multiply them with `mma.sync` or FMA."""
        c, artifact, a, stage_bytes = self.constants, self.artifact, self.artifact.operands["a"], self._stage_bytes()
        if artifact.uses_tensor_cores:
            math = self._tensor_work() / min(self.device.rate, _MMA_SYNC_RATE)
        else:
            math = max(self.m, 32) * self.n * self.k / _FMA_RATE
        shared_memory = 3 * stage_bytes / c.shared_rate  # written once, and read by several warps
        loads = stage_bytes / a.alignment * _LOAD
        busy = max(math, shared_memory) + loads
        if a.layout == "any":
            # Lanes then run along K, whatever the strides are.
            a_is_k_major, b_is_k_major = k_major
            scattered_rows = self.m * (not a_is_k_major) + self.n * (not b_is_k_major)
            busy += scattered_rows * self.k * _SCATTERED_LOAD
        return _Step(busy, c.latency / (artifact.design.stages - 1) + busy / 2)

    def _tma_step(self) -> _Step:
        """Of a kernel whose pipeline TMA fills."""
        c, artifact, design, stage_bytes = self.constants, self.artifact, self.artifact.design, self._stage_bytes()
        if artifact.uses_tensor_cores:
            math = self._tensor_work() / self.device.rate * c.tensor_cores / (1 + design.two_cta)
        else:
            math = (self.m + c.fma_reads) * self.n * self.k / c.fma_rate
        shared_memory = (self._wgmma_reads() + stage_bytes) / c.shared_rate if self.is_persistent else 0
        is_lone = design.warps == 4  # one warpgroup
        busy = (math**8 + shared_memory**8) ** 0.125  # a soft maximum
        busy += c.lone_step * is_lone

        promotes = artifact.operands["a"].dtype in FLOAT8 and artifact.precision == "full"
        promotion = c.promotion * self.m * self.n * 8 / design.warps + c.lone_promotion * is_lone
        busy += self.k / SCALE_BLOCK * (promotion * promotes + c.block_scales * artifact.block_scaled)

        # Without promotion a WGMMA stays in flight, and holds its stage for one step more.
        return _Step(busy, self._stage_latency(design.stages - (not promotes)))

    def _stage_latency(self, stages: int) -> float:
        c = self.constants
        intake_rate = c.intake_rate if self.occupancy == 1 else c.shared_intake_rate
        return max(c.latency / max(stages - c.held_stages, 1), self._stage_bytes() / intake_rate)

    def _packed_step(self, layout: "Layout") -> _Step:
        """Of a kernel that widens its weights in registers."""
        c, design, cells = self.constants, self.artifact.design, self.n * self.k / _CELL_WEIGHTS
        widening, is_lone = c.widening * layout.format.widening_cost, design.warps == 4
        if self.artifact.family == "packed_wide":
            cell = self.m * _CELL_WEIGHTS / self.device.rate * c.tensor_cores + c.unhidden * widening
            cell += c.scaling_row * self.m * layout.groups * layout.scales_groups + c.lone_wide * is_lone
        else:
            cell = widening + c.narrow_row * self.m + c.lone_narrow * is_lone
        return _Step(cells * cell, self._stage_latency(design.stages))

    def _wgmma_reads(self) -> float:
        """Bytes of shared memory in a step. Each instruction reads 64 rows of one operand, and all of the other."""
        if self.artifact.design.swap:
            rows, row_size, other_bytes = self.n, self.b_size, self.m * self.a_size
        else:
            rows, row_size, other_bytes = self.m, self.a_size, self.n * self.b_size
        return rows // _WGMMA_ROWS * (_WGMMA_ROWS * row_size + other_bytes) * self.k

    def _store_time(self) -> float:
        """For each result."""
        c, design = self.constants, self.artifact.design
        if design.store == "tma":
            is_transposed = design.swap and self.artifact.operands["out"].layout == "row"
            return c.transposed_store if is_transposed else c.store
        return c.direct_store if design.store == "direct" else c.staged_store

    def most_rows(self, m: int) -> int:
        """Even routing leaves most groups within a deviation of their mean, `m`."""
        return m + isqrt(m) if self.artifact.grouped else m

    def cost(self, batches: int, m: int, n: int, k: int, cluster: tuple[int, int, int]) -> float:
        """The time with clusters of this many blocks along M, N and K. With groups, `m` is their mean size."""
        c, device = self.constants, self.device
        along_m, along_n, split = cluster
        multicast = along_m * along_n  # blocks that share their loads
        blocks = multicast * split

        # From here on, a tile is a whole cluster's.
        height, width = self.m * along_m, self.n * along_n
        tiles_down = self._group_tiles_down(m, height) if self.artifact.grouped else -(-m // height)
        tiles_across = -(-n // width)
        tiles = batches * tiles_down * tiles_across
        steps = -(-k // (self.k * split))
        waves = -(-tiles // self.slots[blocks])
        full_waves = tiles * blocks / device.multiprocessors
        # Blocks that share a multiprocessor hide each other's waits; the tiles of a persistent block follow in turn.
        turns = waves if self.is_persistent and split == 1 else -(-waves // self.occupancy)

        main_loop = steps * self.step
        math = (waves - c.idle_gain * (waves - full_waves)) * (main_loop + self.drag)
        math += (turns - 1) * self.between_tiles
        if self.is_pingpong:
            # Each of the two warpgroups must also finish its own tiles.
            math = max(math, waves * (main_loop + self.finish * c.pingpong_tail) / 2)
        if blocks == 1 and waves > 1:
            math *= 1 + c.drift * waves * steps / (waves * steps + _DRIFT_STEPS)

        waiting = turns * steps * self.step_latency
        l2_bytes = self._l2_bytes(height, width, tiles_down, tiles_across, tiles / waves, blocks)
        l2 = full_waves * steps * self.k * l2_bytes / (multicast * c.l2_rate)
        memory = self._memory(batches, m, n, k, tiles_down)
        # Too few blocks cannot keep enough loads in flight to read B at the memory's speed.
        starved = batches * n * k * self.b_size / device.bandwidth * c.saturation * waves / full_waves
        p = c.blend
        bound: float = (math**p + waiting**p + l2**p + memory**p + starved**p) ** (1 / p)

        outside_loop = self.outside_loop + c.busy_setup * (2 * full_waves > self.occupancy)
        if split > 1:
            outside_loop += self.exchange * turns + c.launch * (turns - 1)
        return c.launch + bound + outside_loop + c.cluster * (blocks - 1)

    def _group_tiles_down(self, m: int, height: int) -> float:
        """The rows of tiles in a group: a mean, over even routing and routing that is not."""
        most = self.most_rows(m)
        fewest = 2 * m - most
        even = (-(-most // height) + max(1, -(-fewest // height))) / 2
        uneven = max(1, m / height + self.constants.ragged)
        return (even + uneven) / 2

    def _l2_bytes(
        self, height: int, width: int, tiles_down: float, tiles_across: int, running: float, blocks: int
    ) -> float:
        """What a cluster reads from L2 for each element of K, while `running` clusters of `blocks` run at once.

        Neighbours that want the same tile share one read. Consecutive clusters go through a raster group's `depth`
        tiles of one operand, `varied`, with the same tile of the other, `common`.
        """
        c = self.constants
        if self.sweeps_m:
            varied, common = width * self.b_size, height * self.a_size
            depth = min(tiles_across, BAND_ROWS / width, running)
        else:
            varied, common = height * self.a_size, width * self.b_size
            depth = min(tiles_down, BAND_ROWS / height, running)
        # If a cluster's neighbours were any of those that run.
        near = c.neighbours / blocks
        scattered = varied * depth / (depth + near) + common * running / (running + near * depth)
        # If they were the next in order.
        close = max(c.close_neighbours / blocks, 1)
        consecutive = varied * depth / close + common / depth if depth < close else varied + common / close
        return scattered + c.closeness * (consecutive - scattered)

    def _memory(self, batches: int, m: int, n: int, k: int, tiles_down: float) -> float:
        """The time to read A and B, and to write the result."""
        c = self.constants
        further_rows = tiles_down - 1 if tiles_down < 5 else 4
        rereads = c.reread * further_rows + c.band_reread * (m // BAND_ROWS)
        read = k * (m * self.a_size + n * self.b_size * (1 + rereads))
        written = m * n * self.out_size * c.write
        return batches * (read + written) * c.memory / self.device.bandwidth

    def floor(self, batches: int, m: int, n: int, k: int) -> float:
        """No cluster costs less. A search skips the artifacts whose floor is above the best so far."""
        if self.artifact.grouped:
            return 0  # there are few of these
        c = self.constants
        most_along_m, _, most_split = self.max_cluster
        steps = k / self.k
        full_waves = batches * -(-m // self.m) * -(-n // self.n) / self.device.multiprocessors
        fewest_tiles_down = -(-m // (self.m * most_along_m))
        memory_power = self._memory(batches, m, n, k, fewest_tiles_down) ** c.blend

        if 2 * full_waves > self.occupancy:  # too many tiles to split K, so whole waves
            waves = -(-full_waves // 1)
            turns = waves if self.is_persistent else full_waves / self.occupancy
            return self._least(full_waves, waves, turns, steps, memory_power) + c.busy_setup
        whole = self._least(full_waves, 1, 1, steps, memory_power)
        if most_split == 1:
            return whole
        share_of_k = 1 / min(most_split, self.occupancy // full_waves)
        split = self._least(full_waves, share_of_k, share_of_k, steps, memory_power) + self.exchange + c.cluster
        return min(whole, split)

    def _least(self, full_waves: float, waves: float, turns: float, steps: float, memory_power: float) -> float:
        """`cost` without the terms that depend on the cluster. `memory_power` is already raised to the norm's power."""
        c = self.constants
        math = (waves - c.idle_gain * (waves - full_waves)) * steps * self.step
        if turns > 1:
            math += (turns - 1) * self.between_tiles
        waiting = turns * steps * self.step_latency
        p = c.blend
        bound: float = (math**p + waiting**p + memory_power) ** (1 / p)
        return c.launch + bound + self.outside_loop
