"""No manifest can mix widths yet, but tiles and stages are already sized by each operand's own."""

import pytest
from msgspec.structs import replace

from cubinet_aot.families import hopper
from cubinet_aot.families.gemm import product_of
from cubinet_aot.families.hopper_memory import SharedMemory
from cubinet_aot.families.request import GemmRequest

REQUEST = GemmRequest("sm_90a", "bfloat16")


def test_a_tiles_depth_spans_whole_lines_of_both_operands():
    product = product_of(REQUEST)._replace(b_dtype="int8")
    assert product.depth_of(128) == 128
    assert product.spans(128) == {256, 128}
    assert product.stage_bytes(16, 64, 128) == 16 * 256 + 64 * 128


def test_only_the_transposed_operands_width_matters_to_wgmma():
    assert product_of(REQUEST._replace(a_layout="column"))._replace(b_dtype="int8").suits_wgmma
    assert not product_of(REQUEST._replace(b_layout="row"))._replace(b_dtype="int8").suits_wgmma


@pytest.mark.parametrize(("tile", "swap"), [((16, 64, 128), True), ((128, 64, 128), False)])
def test_each_operands_stages_take_its_own_bytes(tile, swap):
    variant = next(hopper.variants(REQUEST._replace(tile=tile, stages=3)))
    assert variant.design.swap == swap
    narrow_b = replace(variant.operands["b"], dtype="int8")
    memory = SharedMemory(replace(variant, operands=variant.operands | {"b": narrow_b}))
    m, n, k = tile
    a_bytes, b_bytes = 3 * m * k * 2, 3 * n * k
    assert memory.tiles == (0, b_bytes if swap else a_bytes)
    assert memory.staging == a_bytes + b_bytes
