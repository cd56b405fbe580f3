"""Estimates how long a GEMM takes, from an artifact's metadata and a device's description. Times are in µs.

The main loop is bound by the slowest of the tensor cores, the path into each multiprocessor, L2 and memory.
"""

from math import isqrt
from typing import NamedTuple

from cubinet.format.dtypes import FLOAT8, ITEMSIZE
from cubinet.format.schema import Artifact
from cubinet.selection.device import Device

_SHARED_MEMORY = 228 * 1024
_MMA_SYNC_RATE = 1.9e6  # the most that a multiprocessor reaches without its generation's own instructions
_FMA_RATE = 0.15e6
_SCATTERED_LOAD = 3e-4  # for each element, where a warp's lanes all read different lines
_DRIFT_STEPS = 2000  # after which half of the drift has set in
BAND_ROWS = 2048  # of the tiles that are swept together
# By cluster size: the share of the multiprocessors that clusters can fill, since none may span two groups of them.
_USABLE = {1: 1.0, 2: 1.0, 3: 0.9, 4: 0.91, 6: 0.73, 8: 0.85}


class Constants(NamedTuple):
    """Least-squares fit on an H100, checked on an H200 and by `benchmarks.linear`. Rates are for each µs."""

    launch: float = 1.75
    busy_setup: float = 0.23  # more, if the blocks take over half of the room that there is for them
    lone_setup: float = 0.19  # more, if none can start beside those of the kernel before
    tensor_cores: float = 1.01  # times the time at the device's rate
    fma_rate: float = 1.75e5  # float32 multiply-adds in a multiprocessor
    fma_reads: float = 1.7  # reading the weights costs as much as this many more rows
    shared_rate: float = 3.1e5  # bytes through a multiprocessor's shared memory
    lone_step: float = 0.0167  # for each stage, if no other warpgroup fills the gaps
    promotion: float = 1.03e-6  # for each accumulator, in each 128 of K
    lone_promotion: float = 0.0224  # in each 128 of K, if no other warpgroup fills the gaps
    block_scales: float = 0.021  # in each 128 of K
    intake_rate: float = 2.14e5  # bytes into a multiprocessor
    shared_intake_rate: float = 1.64e5  # the same for a block, if another may run beside it
    latency: float = 0.744  # of a load from memory
    held_stages: float = 0.37  # those that wait to be read, and so have no load in flight
    l2_rate: float = 4.7e4  # bytes to each multiprocessor
    neighbours: float = 14.3  # multiprocessors that can share a read of L2
    close_neighbours: float = 7.57  # those of them whose blocks are consecutive
    closeness: float = 0.35  # how much of the sharing is among those
    memory: float = 1.01  # times the time at the device's bandwidth
    write: float = 0.729  # times the cost of a read
    reread: float = 0.21  # of B from memory, for each further row of clusters, up to four
    band_reread: float = 0.294  # the same, for each band
    saturation: float = 0.392  # the share of the multiprocessors that it takes to fill the memory's bandwidth
    idle_gain: float = 0.238  # a part-filled wave runs at higher clocks
    drift: float = 0.193  # lost in a long run, as blocks outside clusters fall out of step and stop sharing L2
    ragged: float = 0.582  # rows of tiles that a group takes beyond its size, if routing is uneven
    store: float = 2.76e-5  # for each result
    direct_store: float = 4.12e-5
    transposed_store: float = 4.26e-5
    staged_store: float = 5.18e-5
    part_line: float = 8.39e-6  # more, in the main loop's time, if stores fill only part of a line
    epilogue: float = 2.71e-5
    tile: float = 0.143
    pingpong_tail: float = 1.33
    split: float = 0.19
    exchange: float = 6.63e-5  # for each accumulator of a split tile
    cluster: float = 0.0477  # for each further block in a cluster
    blend: float = 4.38  # the norm that joins the bounds: the lower, the less they overlap


CONSTANTS = Constants()
# Fitted apart. A group's tiles run side by side, so more of B's rereads hit L2.
GROUPED_CONSTANTS = Constants(launch=2.53, l2_rate=3.6e4, write=1.27, reread=0.13, store=4.46e-5, cluster=0, blend=5.73)


class Profile:
    """What is known of an artifact's speed before the problem is."""

    def __init__(self, artifact: Artifact, device: Device, constants: Constants, *, k_major: tuple[bool, bool]) -> None:
        """`k_major` says whether the call's A and B are contiguous along K."""
        design, operand, c = artifact.design, artifact.operands["a"], constants
        self.artifact, self.device, self.constants = artifact, device, c
        self.m, self.n, self.k = m, n, k = design.tile
        self.size, self.out_size = ITEMSIZE[operand.dtype], ITEMSIZE[artifact.operands["out"].dtype]
        self.is_pingpong = design.schedule == "pingpong"
        self.is_persistent = self.is_pingpong or design.schedule == "cooperative"
        by_registers = 65536 // max(1, artifact.resources.registers * 32 * (design.warps + self.is_persistent))
        self.occupancy = max(1, min(_SHARED_MEMORY // (artifact.resources.shared_memory + 1024), by_registers))
        self.max_cluster = design.cluster if self.is_persistent else (1, 1, 1)
        self.sweeps_m = design.swap and not artifact.grouped  # otherwise a band of tile rows sweeps along N

        line, rows = k * self.size, n if design.swap else m
        work, self.loaded = m * n * line / 2, (m + n) * line
        if design.schedule == "tiled":
            math = (
                work / min(device.rate, _MMA_SYNC_RATE)
                if artifact.uses_tensor_cores
                else max(m, 32) * n * k / _FMA_RATE
            )
            self.step = max(math, 3 * self.loaded / c.shared_rate) + self.loaded / operand.alignment * 6e-5
            if operand.layout == "any":
                self.step += (m * (not k_major[0]) + n * (not k_major[1])) * k * _SCATTERED_LOAD
            self.step_latency = c.latency / (design.stages - 1) + self.step / 2
        else:
            shared = (rows // 64 * (64 + m + n - rows) * line + self.loaded) / c.shared_rate
            math = work / device.rate * c.tensor_cores / (1 + design.two_cta)
            if not artifact.uses_tensor_cores:
                math = (m + c.fma_reads) * n * k / c.fma_rate
            is_lone, promotes = design.warps == 4, operand.dtype in FLOAT8 and artifact.precision == "full"
            promotion = c.promotion * m * n * 8 / design.warps + c.lone_promotion * is_lone
            self.step = (math**8 + (shared * self.is_persistent) ** 8) ** 0.125 + c.lone_step * is_lone
            self.step += k / 128 * (promotion * promotes + c.block_scales * artifact.block_scaled)
            in_flight = design.stages - c.held_stages - (not promotes)
            intake = c.intake_rate if self.occupancy == 1 else c.shared_intake_rate
            self.step_latency = max(c.latency / max(in_flight, 1), self.loaded / intake)
        per_result = {"tma": c.store, "direct": c.direct_store, "staged": c.staged_store}[design.store]
        if design.swap and design.store == "tma" and artifact.operands["out"].layout == "row":
            per_result = c.transposed_store
        self.finish = m * n * (per_result + c.epilogue * (artifact.epilogue is not None))
        # What a persistent block spends between its tiles, and any block outside its main loop.
        self.between = 0.0 if self.is_pingpong else c.tile + self.finish
        self.last = self.finish * (c.pingpong_tail if self.is_pingpong else 1) + c.lone_setup * (self.occupancy == 1)
        self.drag = m * n * c.part_line * (design.store == "tma" and design.fragment[1] * self.out_size < 128)
        self.exchange = c.split + c.exchange * m * n
        # By their size: how many clusters run at once, at one block for each multiprocessor.
        self.slots = {size: max(1, int(device.multiprocessors * share) // size) for size, share in _USABLE.items()}

    def floor(self, batches: int, m: int, n: int, k: int) -> float:
        """No cluster costs less. A search skips the artifacts whose floor is above the best so far."""
        if self.artifact.grouped:
            return 0  # there are few of these
        c, steps, most = self.constants, k / self.k, self.max_cluster
        busy = batches * -(-m // self.m) * -(-n // self.n) / self.device.multiprocessors
        memory = self._memory(batches, m, n, k, -(-m // (self.m * most[0]))) ** c.blend
        if 2 * busy > self.occupancy:  # too many tiles to split K, so whole waves
            waves = -(-busy // 1)
            turns = waves if self.is_persistent else busy / self.occupancy
            return self._least(busy, waves, turns, steps, memory) + c.busy_setup
        whole = self._least(busy, 1, 1, steps, memory)
        if most[2] == 1:
            return whole
        share = 1 / min(most[2], self.occupancy // busy)
        return min(whole, self._least(busy, share, share, steps, memory) + self.exchange + c.cluster)

    def _least(self, busy: float, waves: float, turns: float, steps: float, memory: float) -> float:
        """`memory` is already raised to the norm's power."""
        c = self.constants
        math = (waves - c.idle_gain * (waves - busy)) * steps * self.step + (turns > 1) * (turns - 1) * self.between
        main: float = (math**c.blend + (turns * steps * self.step_latency) ** c.blend + memory) ** (1 / c.blend)
        return c.launch + main + self.last

    def _memory(self, batches: int, m: int, n: int, k: int, down: float) -> float:
        c = self.constants
        rereads = c.reread * (down - 1 if down < 5 else 4) + c.band_reread * (m // BAND_ROWS)
        moved = k * self.size * (m + n * (1 + rereads)) + m * n * self.out_size * c.write
        return batches * moved * c.memory / self.device.bandwidth

    def _down(self, m: int, height: int) -> float:
        """Rows of tiles. For groups it is a mean, over even routing and routing that is not."""
        if not self.artifact.grouped:
            return -(-m // height)
        most = self.most_rows(m)
        even = (-(-most // height) + max(1, -(-(2 * m - most) // height))) / 2
        return (even + max(1, m / height + self.constants.ragged)) / 2

    def most_rows(self, m: int) -> int:
        """Even routing leaves most groups within a deviation of their mean."""
        return m + isqrt(m) if self.artifact.grouped else m

    def _l2_lines(self, height: int, width: int, down: float, across: int, running: float, blocks: int) -> float:
        """Of A and B, that a cluster reads from L2 in a step. Neighbours that want the same tile share one read."""
        c, (swept, other, count) = self.constants, (width, height, across) if self.sweeps_m else (height, width, down)
        count = min(count, BAND_ROWS / swept, running)
        near, close = c.neighbours / blocks, max(c.close_neighbours / blocks, 1)
        scattered = swept * count / (count + near) + other * running / (running + near * count)
        consecutive = swept * count / close + other / count if count < close else swept + other / close
        return scattered + c.closeness * (consecutive - scattered)

    def cost(self, batches: int, m: int, n: int, k: int, cluster: tuple[int, int, int]) -> float:
        c, (along_m, along_n, split), processors = self.constants, cluster, self.device.multiprocessors
        height, width, sharers = self.m * along_m, self.n * along_n, along_m * along_n
        down, across, blocks, steps = self._down(m, height), -(-n // width), sharers * split, -(-k // (self.k * split))
        tiles = batches * down * across
        waves, full_waves = -(-tiles // self.slots[blocks]), tiles * blocks / processors
        # Blocks that share a multiprocessor hide each other's waits; the tiles of a persistent block follow in turn.
        turns = waves if self.is_persistent and split == 1 else -(-waves // self.occupancy)
        math = (waves - c.idle_gain * (waves - full_waves)) * (steps * self.step + self.drag)
        math, rest = math + (turns - 1) * self.between, self.last + c.busy_setup * (2 * full_waves > self.occupancy)
        if self.is_pingpong:
            math = max(math, waves * (steps * self.step + self.finish * c.pingpong_tail) / 2)
        if blocks == 1 and waves > 1:
            math *= 1 + c.drift * waves * steps / (waves * steps + _DRIFT_STEPS)
        if split > 1:
            rest += self.exchange * turns + c.launch * (turns - 1)

        waiting, memory = turns * steps * self.step_latency, self._memory(batches, m, n, k, down)
        lines = self._l2_lines(height, width, down, across, tiles / waves, blocks)
        l2 = full_waves * steps * self.k * self.size * lines / (sharers * c.l2_rate)
        starved = batches * n * k * self.size / self.device.bandwidth * c.saturation * waves / full_waves
        p = c.blend
        main: float = (math**p + waiting**p + l2**p + memory**p + starved**p) ** (1 / p)
        return c.launch + main + rest + c.cluster * (blocks - 1)
