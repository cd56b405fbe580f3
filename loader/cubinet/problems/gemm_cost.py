"""Estimates how long a GEMM takes, from an artifact's metadata and a device's description. Times are in µs.

The main loop is bound by the slowest of the tensor cores, the path into each multiprocessor, L2 and memory.
"""

from typing import NamedTuple

from cubinet.device import Device
from cubinet.dtypes import FLOAT8, ITEMSIZE
from cubinet.schema import Artifact

_SHARED_MEMORY = 228 * 1024
_MMA_SYNC_RATE = 1.9e6  # the most that a multiprocessor reaches without its generation's own instructions
_FMA_RATE = 0.15e6
# By cluster size: the share of the multiprocessors that clusters can fill, since none may span two groups of them.
_USABLE = {1: 1.0, 2: 1.0, 3: 0.9, 4: 0.91, 6: 0.73, 8: 0.85}


class Constants(NamedTuple):
    """Least-squares fit to times on an H100 and an H200; `benchmarks.linear` checks it. Rates are for each µs."""

    launch: float = 1.9
    tensor_cores: float = 1.0  # times the time at the device's rate
    shared_rate: float = 2.61e5  # bytes through a multiprocessor's shared memory
    step: float = 0.000741  # for each stage
    lone_step: float = 0.0161  # more, if no other warpgroup fills the gaps
    promotion: float = 6e-6  # for each accumulator, in each 128 of K
    intake_rate: float = 2.23e5  # bytes into a multiprocessor
    latency: float = 1.0  # of a load from memory
    l2_rate: float = 1.39e7
    memory: float = 0.903  # times the time at the device's bandwidth
    reread: float = 0.599  # of B from memory, for each further row of clusters, up to four
    saturation: float = 0.586  # the share of the multiprocessors that it takes to fill the memory's bandwidth
    shared_saturation: float = 0.461  # the same, if the next kernel's blocks fit beside them and so spread evenly
    idle_gain: float = 0.187  # a part-filled wave runs at higher clocks
    store: float = 7.04e-5  # for each result
    direct_store: float = 0.000214
    transposed_store: float = 9.77e-5
    staged_store: float = 9.37e-5
    part_line: float = 1.04e-5  # more, in the main loop's time, if stores fill only part of a line
    epilogue: float = 1.67e-5
    tile: float = 0.0225
    pingpong_tail: float = 1.47
    split: float = 0.367
    exchange: float = 8.32e-5  # for each accumulator of a split tile
    cluster: float = 0.0991  # for each further block in a cluster
    smaller_shared: float = 0.0568  # lost by multicasting the smaller operand of the two
    multicast_gain: float = 0.0262  # of the tensor cores' time, through the power that it saves


CONSTANTS = Constants()


class Profile:
    """What is known of an artifact's speed before the problem is."""

    def __init__(self, artifact: Artifact, device: Device, constants: Constants = CONSTANTS) -> None:
        design, operand, c = artifact.design, artifact.operands["a"], constants
        self.artifact, self.device, self.constants = artifact, device, c
        self.m, self.n, self.k = m, n, k = design.tile
        self.size, self.out_size = ITEMSIZE[operand.dtype], ITEMSIZE[artifact.operands["out"].dtype]
        self.is_pingpong = design.schedule == "pingpong"
        self.is_persistent = self.is_pingpong or design.schedule == "cooperative"
        by_registers = 65536 // max(1, artifact.resources.registers * 32 * (design.warps + self.is_persistent))
        self.occupancy = max(1, min(_SHARED_MEMORY // (artifact.resources.shared_memory + 1024), by_registers))
        self.saturation = device.multiprocessors * (c.saturation if self.occupancy == 1 else c.shared_saturation)
        self.max_cluster = design.cluster if self.is_persistent else (1, 1, 1)

        line, rows = k * self.size, n if design.swap else m
        work, self.loaded = m * n * line / 2, (m + n) * line
        self.intensity = 64 * (m + n) / (m * n)  # of its loads, where a 128 × 128 tile has 1
        if design.schedule == "tiled":
            is_exact = operand.dtype == "float32" and artifact.precision == "full"
            math = m * n * k / _FMA_RATE if is_exact else work / min(device.rate, _MMA_SYNC_RATE)
            self.step = max(math, 3 * self.loaded / c.shared_rate) + self.loaded / operand.alignment * 6e-5
            self.step_latency = c.latency / (design.stages - 1) + self.step / 2
        else:
            shared = (rows // 64 * (64 + m + n - rows) * line + self.loaded) / c.shared_rate
            math = work / device.rate * c.tensor_cores / (1 + design.two_cta)
            self.step = (
                (math**8 + (shared * self.is_persistent) ** 8) ** 0.125 + c.step + c.lone_step * (design.warps == 4)
            )
            if operand.dtype in FLOAT8 and artifact.precision == "full":
                self.step += c.promotion * m * n * k / 128 * 8 / design.warps
            self.step_latency = max(c.latency / design.stages, self.loaded / c.intake_rate)
        per_result = {"tma": c.store, "direct": c.direct_store, "staged": c.staged_store}[design.store]
        if design.swap and design.store == "tma" and artifact.operands["out"].layout == "row":
            per_result = c.transposed_store
        self.finish = m * n * (per_result + c.epilogue * (artifact.epilogue is not None))
        self.drag = m * n * c.part_line * (design.store == "tma" and design.fragment[1] * self.out_size < 128)
        self.exchange = c.split + c.exchange * m * n
        # By their size: how many clusters run at once, at one block for each multiprocessor.
        self.slots = {size: max(1, int(device.multiprocessors * share) // size) for size, share in _USABLE.items()}

    def floor(self, batches: int, m: int, n: int, k: int) -> float:
        """No cluster costs less. A search skips the artifacts whose floor is above the best so far."""
        c, line = self.constants, batches * k * self.size
        busy = batches * -(-m // self.m) * -(-n // self.n) / self.device.multiprocessors
        if 2 * busy > self.occupancy:  # too many tiles to split K, so they come in whole waves
            busy += (1 - c.idle_gain) * (-busy % 1)
        math = busy * k / self.k * self.step * (1 - 2 * c.multicast_gain)
        memory = (line * (m + n) + batches * m * n * self.out_size) * c.memory / self.device.bandwidth
        main: float = (math**8 + memory**8) ** 0.125
        return c.launch + main + self.finish

    def cost(self, batches: int, m: int, n: int, k: int, cluster: tuple[int, int, int]) -> float:
        c, (along_m, along_n, split) = self.constants, cluster
        down, across = -(-m // (self.m * along_m)), -(-n // (self.n * along_n))
        tiles, blocks, steps = batches * down * across, along_m * along_n * split, -(-k // (self.k * split))
        slots = self.slots[blocks]
        waves = -(-tiles // slots)
        # Blocks that share a multiprocessor hide each other's waits; the tiles of a persistent block follow in turn.
        turns = waves if self.is_persistent and split == 1 else -(-waves // self.occupancy)
        busy = waves - c.idle_gain * (waves - tiles * blocks / self.device.multiprocessors)
        math = busy * (steps * self.step * (1 - c.multicast_gain * (along_m + along_n - 2)) + self.drag)
        if along_m != along_n and (along_m > along_n) == (m > n):
            math *= 1 + c.smaller_shared * self.intensity
        waiting = turns * steps * self.step_latency
        line = batches * k * self.size
        l2 = line * (m * across + n * down) / c.l2_rate
        reads = line * (m + n * (1 + c.reread * min(down - 1, 4)))
        memory = (reads + batches * m * n * self.out_size) * c.memory / self.device.bandwidth
        starved = line * n / self.device.bandwidth * self.saturation * waves / (tiles * blocks)
        if self.is_pingpong:
            math = max(math, waves * (steps * self.step + self.finish * c.pingpong_tail) / 2)
            rest = self.finish * c.pingpong_tail
        else:
            math, rest = math + (turns - 1) * (c.tile + self.finish), self.finish
        if split > 1:
            rest += self.exchange * turns + c.launch * (turns - 1)
        main: float = (math**8 + waiting**8 + l2**8 + memory**8 + starved**8) ** 0.125
        return c.launch + main + rest + c.cluster * (blocks - 1)
