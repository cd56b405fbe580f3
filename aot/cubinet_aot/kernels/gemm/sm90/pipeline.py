"""A ring of shared-memory stages between a producer and its consumers, and the cluster around it."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Constexpr, Int32, cute

from cubinet_aot.kernels.common import ptx


def init_barrier(barrier: Int32, arrivals: Int32 | int) -> None:
    ptx.asm("mbarrier.init.shared::cta.b64 [$0], $1;", barrier, arrivals)


def expect_bytes(barrier: Int32, count: Int32 | int) -> None:
    ptx.asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, count)


def wait(barrier: Int32, parity: Int32 | int, scope: str = "cta") -> None:
    attempt = f"mbarrier.try_wait.parity.acquire.{scope}.shared::cta.b64 done, [$0], $1, 10000000;"
    ptx.asm(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", barrier, parity)


def in_block(address: Int32, rank: Int32) -> Int32:
    """The same shared-memory address in another block of the cluster."""
    return ptx.compute("mapa.shared::cluster.u32", Int32, address, rank)


def sync_cluster() -> None:
    """Wait for every thread of the cluster that has not exited."""
    ptx.asm("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")


class Cluster(NamedTuple):
    """Blocks along P and Q (one or two each), which share loads, and along K, which share a tile."""

    p: Int32
    q: Int32
    k: Int32

    @property
    def sharers(self) -> Int32:
        return self.p * self.q

    def position(self) -> "Cluster":
        """Where this block is. Ranks run along P first."""
        rank = cute.arch.block_idx_in_cluster()
        return Cluster(rank & (self.p - 1), (rank >> (self.p - 1)) & (self.q - 1), rank >> (self.p + self.q - 2))


@dataclass(frozen=True)
class Ring:
    """A position counts stages over two laps, so that it holds both the stage and the barrier's parity."""

    barriers: Int32
    stages: Constexpr[int]

    def init(self, lane: Int32, arrivals: int, releases: Int32) -> None:
        """By one lane for each stage."""
        init_barrier(self.barriers + lane * 8, arrivals)
        init_barrier(self.barriers + (self.stages + lane) * 8, releases)

    def stage(self, position: Int32) -> Int32:
        return ptx.select(position < self.stages, position, position - self.stages)

    def next(self, position: Int32) -> Int32:
        return ptx.select(position == 2 * self.stages - 1, 0, position + 1)

    def skip(self, position: Int32, count: Int32) -> Int32:
        return (position + count) % (2 * self.stages)

    def filled(self, position: Int32) -> Int32:
        """The barrier that a stage's loads complete on."""
        return self.barriers + self.stage(position) * 8

    def wait_until_free(self, position: Int32) -> None:
        wait(self.filled(position) + self.stages * 8, Int32(position < self.stages))

    def wait_until_filled(self, position: Int32) -> None:
        wait(self.filled(position), Int32(position >= self.stages))

    def release(self, position: Int32, rank: Int32, when: Boolean) -> None:
        """Tell block `rank` that this warp has read the stage."""
        barrier = in_block(self.filled(position) + self.stages * 8, rank)
        ptx.asm("@$1 mbarrier.arrive.shared::cluster.b64 _, [$0];", barrier, when)

    def release_own(self, position: Int32) -> None:
        """Tell this block that this thread has read the stage."""
        ptx.asm("mbarrier.arrive.shared::cta.b64 _, [$0];", self.filled(position) + self.stages * 8)


class Reader(NamedTuple):
    """A consumer warp. Each block that loads a share of a stage hears of its release from one lane."""

    base: Int32
    member: Int32  # its number among the warps that share a tile
    ring: Ring
    peer: Int32
    releases: Boolean
