"""The readers of checkpoints, on what vLLM and compressed-tensors themselves quantise and pack."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.scalar_type import scalar_types

from cubinet import checkpoints
from tests.loader.test_checkpoints import meaning

N, K = 256, 384
WEIGHT = torch.randn(N, K, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("kind", [scalar_types.uint4b8, scalar_types.uint8b128], ids=str)
def test_vllms_gptq(kind):
    expected, codes, scales, _ = quant_utils.quantize_weights(WEIGHT.T, kind, 128)
    qweight = quant_utils.pack_rows(codes, kind.size_bits, K, N)
    assert torch.equal(meaning(checkpoints.gptq(qweight, scales, bits=kind.size_bits, group_size=128)), expected.T)


def test_vllms_awq():
    expected, codes, scales, zeros = quant_utils.quantize_weights(WEIGHT.T, scalar_types.uint4, 64, zero_points=True)
    qweight, qzeros = (quant_utils.awq_pack(each, 4, *each.shape) for each in (codes, zeros))
    assert torch.equal(meaning(checkpoints.awq(qweight, scales, qzeros, group_size=64)), expected.T)


def compressed(format, **settings):
    """The tensors that the library stores, and the weight that it makes of them."""
    arguments = QuantizationArgs(**settings)
    rows, columns = arguments.block_structure or (1, arguments.group_size or K)
    blocks = WEIGHT.view(N // rows, rows, K // columns, columns)
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress({"weight": WEIGHT, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    expected = compressor.decompress(dict(tensors), scheme)["weight"].float()
    assert (expected - WEIGHT).abs().mean() < 0.15
    return tensors, expected


@pytest.mark.parametrize(("bits", "size", "symmetric"), [(4, 128, True), (4, 32, False), (8, None, True)])
def test_compressed_integers(bits, size, symmetric):
    strategy = "group" if size else "channel"
    tensors, expected = compressed(
        "pack-quantized", num_bits=bits, strategy=strategy, group_size=size, symmetric=symmetric
    )
    del tensors["weight_shape"]
    layer = checkpoints.compressed_integers(**tensors, num_bits=bits, group_size=size, columns=K)
    assert torch.equal(meaning(layer), expected)


@pytest.mark.parametrize("block", [None, [128, 128]])
def test_compressed_float8(block):
    strategy = "block" if block else "channel"
    tensors, expected = compressed("float-quantized", type="float", strategy=strategy, block_structure=block)
    assert torch.equal(meaning(checkpoints.compressed_float8(**tensors, block_structure=block)), expected)


def test_compressed_mxfp4():
    settings = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
    tensors, expected = compressed("mxfp4-pack-quantized", **settings)
    assert torch.equal(meaning(checkpoints.compressed_mxfp4(**tensors)), expected)
