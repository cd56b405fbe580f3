"""Adds up the accumulators of blocks that split K, through distributed shared memory.

Warp w's sums end in the block of K rank w % split, and are added in rank order: no atomics, no workspace.
"""

import cutlass
from cutlass import Boolean, Int32, cute

from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.gemm.sm90.pipeline import Cluster, arrive_and_expect, in_block, wait_barrier

_SEND = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
_BYTES_PER_VALUE = 4 * 32  # one accumulator of each lane


@cute.jit
def add_across_cluster(
    accumulators: cute.Tensor, cluster: Cluster, warp: Int32, inbox: Int32, barrier: Int32
) -> Boolean:
    """Returns whether this warp now holds the sums. `inbox` must be free in every block; use it once.

    A block's inbox has a slot for each sender of each warp that it owns. In a slot, lanes take 16 bytes in turn.
    """
    count, rank = cute.size(accumulators), cluster.position().k
    slot_bytes, senders = count * _BYTES_PER_VALUE, cluster.k - 1
    owned_before = warp // cluster.k  # warps with the same owner
    owner = warp - owned_before * cluster.k
    slots = inbox + owned_before * senders * slot_bytes + cute.arch.lane_idx() * 16
    if rank == owner:
        # The barrier counts bytes, and may count them before it is told how many to expect.
        with cute.arch.elect_one():
            arrive_and_expect(barrier, senders * slot_bytes)
        wait_barrier(barrier, 0, scope="cluster")
        for sender in cutlass.range(senders, unroll=1):
            for i in cutlass.range_constexpr(0, count, 4):
                words = ptx.load(slots + sender * slot_bytes, 16, i * _BYTES_PER_VALUE)
                for j in cutlass.range_constexpr(4):
                    accumulators[i + j] += words[j].bitcast(accumulators.element_type)
    else:
        # The owner cannot exit before these land, since it waits for them.
        block = cute.arch.block_idx_in_cluster() + (owner - rank) * cluster.multicast_blocks
        among_senders = rank - Int32(rank > owner)
        slot = in_block(slots + among_senders * slot_bytes, block)
        for i in cutlass.range_constexpr(0, count, 4):
            values = [accumulators[i + j].bitcast(Int32) for j in range(4)]
            text = f"{_SEND} [$0+{i * _BYTES_PER_VALUE}], {ptx.registers(2, 4)}, [$1];"
            ptx.asm(text, slot, in_block(barrier, block), *values)
    return rank == owner
