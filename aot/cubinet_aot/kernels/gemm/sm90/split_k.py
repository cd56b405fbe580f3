"""Adds up the accumulators of blocks that split K, through distributed shared memory.

Warp w's sums end in the block of K rank w % split, and are added in rank order: no atomics, no workspace.
"""

import cutlass
from cutlass import Boolean, Int32, cute

from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.gemm.sm90 import pipeline
from cubinet_aot.kernels.gemm.sm90.pipeline import Cluster


@cute.jit
def add_across_cluster(
    accumulators: cute.Tensor, cluster: Cluster, warp: Int32, inbox: Int32, barrier: Int32
) -> Boolean:
    """Returns whether this warp now holds the sums. `inbox` must be free in every block; use it once."""
    count, rank = cute.size(accumulators), cluster.position().k
    slot_bytes, senders = count * 4 * 32, cluster.k - 1
    turn = warp // cluster.k
    owner = warp - turn * cluster.k
    slots = inbox + turn * senders * slot_bytes + cute.arch.lane_idx() * 16
    if rank == owner:
        with cute.arch.elect_one():
            pipeline.expect_bytes(barrier, senders * slot_bytes)
        pipeline.wait(barrier, 0, "cluster")
        for sender in cutlass.range(senders, unroll=1):
            for i in cutlass.range_constexpr(0, count, 4):
                words = ptx.load(slots + sender * slot_bytes, 16, i * 128)
                for j in cutlass.range_constexpr(4):
                    accumulators[i + j] += words[j].bitcast(accumulators.element_type)
    else:
        block = cute.arch.block_idx_in_cluster() + (owner - rank) * cluster.sharers
        slot = pipeline.in_block(slots + (rank - Int32(rank > owner)) * slot_bytes, block)
        for i in cutlass.range_constexpr(0, count, 4):
            send = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [$0+{i * 128}]"
            values = [accumulators[i + j].bitcast(Int32) for j in range(4)]
            ptx.asm(f"{send}, {ptx.registers(2, 4)}, [$1];", slot, pipeline.in_block(barrier, block), *values)
    return rank == owner
