"""The pipeline of shared-memory stages between a producer and its consumers, and the cluster around it.

Each stage has two mbarriers: the full one completes when its loads have landed, and the empty one when every consumer
has read it. docs/kernels.md says why this is not `cutlass.pipeline`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import AddressSpace, Boolean, Constexpr, Int32, Int64, cute

from cubinet_aot.families.hopper_memory import BARRIER_BYTES
from cubinet_aot.kernels.common import ptx

Fill = Callable[[Int32, Int32, Int32], None]  # starts loading a stage; takes K, the stage and its full barrier
_SUSPEND_NS = 10_000_000  # the longest that one attempt sleeps; it wakes as soon as the barrier completes


def _pointer(barrier: Int32) -> cute.Pointer:
    return cute.make_ptr(Int64, barrier, AddressSpace.smem, assumed_align=BARRIER_BYTES)


def init_barrier(barrier: Int32, arrivals: Int32 | int) -> None:
    cute.arch.mbarrier_init(_pointer(barrier), arrivals)


def arrive_and_expect(barrier: Int32, size: Int32 | int) -> None:
    """Arrive, and hold the barrier open until `size` bytes have landed."""
    ptx.asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, size)


def wait_barrier(barrier: Int32, parity: Int32 | int, scope: str = "cta") -> None:
    """Wait until the phase of this parity is over. On a new barrier, parity 1 passes at once."""
    attempt = f"mbarrier.try_wait.parity.acquire.{scope}.shared::cta.b64 done, [$0], $1, {_SUSPEND_NS};"
    ptx.asm(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", barrier, parity)


def in_block(address: Int32, rank: Int32) -> Int32:
    """The same shared-memory address in another block of the cluster."""
    return ptx.compute("mapa.shared::cluster.u32", Int32, address, rank)


def sync_cluster() -> None:
    """Wait for every thread of the cluster that has not exited. It orders no memory by itself."""
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()


class Cluster(NamedTuple):
    """Blocks along P and Q (one or two each), which multicast their loads, and along K, which split a tile."""

    p: Int32
    q: Int32
    k: Int32

    @property
    def multicast_blocks(self) -> Int32:
        """How many blocks work on the same part of K, and so load for one another."""
        return self.p * self.q

    def position(self) -> "Cluster":
        """Where this block is. Ranks run along P first, then Q."""
        # For an extent of 1 or 2, one less is both its mask and its logarithm.
        rank = cute.arch.block_idx_in_cluster()
        return Cluster(
            p=rank & (self.p - 1),
            q=(rank >> (self.p - 1)) & (self.q - 1),
            k=rank >> (self.p + self.q - 2),
        )


@dataclass(frozen=True)
class Pipeline:
    """`barriers` is the address of the full barriers, which the empty ones follow.

    A thread's `state` counts stages over two laps, so that one register holds both the stage and the phase.
    """

    barriers: Int32
    stages: Constexpr[int]

    def init(self, stage: Int32, full_arrivals: int, empty_arrivals: Int32) -> None:
        init_barrier(self.barriers + stage * BARRIER_BYTES, full_arrivals)
        init_barrier(self.barriers + (self.stages + stage) * BARRIER_BYTES, empty_arrivals)

    def stage(self, state: Int32) -> Int32:
        return ptx.select(state < self.stages, state, state - self.stages)

    def next(self, state: Int32) -> Int32:
        return ptx.select(state == 2 * self.stages - 1, 0, state + 1)

    def skip(self, state: Int32, count: Int32) -> Int32:
        return (state + count) % (2 * self.stages)

    def full_barrier(self, state: Int32) -> Int32:
        return self.barriers + self.stage(state) * BARRIER_BYTES

    def empty_barrier(self, state: Int32) -> Int32:
        return self.full_barrier(state) + self.stages * BARRIER_BYTES

    def producer_acquire(self, state: Int32) -> None:
        """Wait until the stage is empty. That is the phase of the lap before, so the first lap never waits."""
        wait_barrier(self.empty_barrier(state), Int32(state < self.stages))

    def consumer_wait(self, state: Int32) -> None:
        """Wait until the stage is full."""
        wait_barrier(self.full_barrier(state), Int32(state >= self.stages))

    def consumer_release(self, state: Int32, rank: Int32, when: Boolean) -> None:
        """Tell the producer of block `rank` that this warp has read the stage."""
        barrier = in_block(self.empty_barrier(state), rank)
        ptx.asm("@$1 mbarrier.arrive.shared::cluster.b64 _, [$0];", barrier, when)

    def lane_release(self, state: Int32) -> None:
        """Tell this block's producer that this lane has read the stage.

        One lane could arrive for all after a `sync_warp`, but racecheck does not take that as ordering their reads.
        """
        cute.arch.mbarrier_arrive(_pointer(self.empty_barrier(state)))


class ConsumerWarp(NamedTuple):
    """What a main loop knows of the warp that runs it."""

    smem: Int32  # where the block's shared memory starts
    number: Int32  # among the warps of its consumer
    pipeline: Pipeline
    # Each block that multicasts into a stage must hear of its release. One lane tells each.
    peer: Int32
    tells_peer: Boolean
