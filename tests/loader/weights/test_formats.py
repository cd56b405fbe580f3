"""A packed weight holds the values that its format defines, whichever dtype they are widened to."""

import pytest
import torch

import cubinet
from tests.gpu.support import HALVES
from tests.weights import E2M1, GROUP_SIZES, PACKINGS, Sample, sample

F8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


@pytest.fixture(params=HALVES, ids=str)
def widened(request, k, device):
    """The weights as a kernel sees them: the product with an identity."""

    def through_a_kernel(weight):
        identity = torch.eye(weight.shape[1], dtype=request.param, device=device)
        return k.linear(identity, weight).T.double()

    through_a_kernel.dtype = request.param
    return through_a_kernel


def everywhere(codes, n=64, k=128):
    """Each of `codes` in every column, and in rows of either parity."""
    rows, columns = (torch.arange(count, device=codes.device) for count in (max(n, len(codes)), k))
    return codes[(rows[:, None] + 3 * columns) % len(codes)]


def all_bits(dtype, device):
    integers = getattr(torch, f"int{8 * dtype.itemsize}")
    return torch.arange(256**dtype.itemsize, device=device).to(integers).view(dtype)


def test_every_int4_code_with_every_zero(widened, device):
    codes = everywhere(torch.arange(16, dtype=torch.uint8, device=device), n=16 * 17)
    zeros = torch.arange(17, device=device).repeat_interleave(16)[:, None]
    ones = torch.ones(len(codes), 1, device=device)
    assert torch.equal(widened(cubinet.pack_weight(codes, "int4", scales=ones, zeros=zeros)), codes.double() - zeros)
    assert torch.equal(widened(cubinet.pack_weight(codes, "int4", scales=ones)), codes.double() - 8)


@pytest.mark.parametrize("format", ["int8", "float8_e4m3fn"])
def test_every_code_of_a_byte(widened, device, format):
    codes = all_bits(getattr(torch, format), device)
    values = everywhere(codes.view(torch.uint8)[codes.float().isfinite()]).view(codes.dtype)
    weight = cubinet.pack_weight(values, format, scales=torch.ones((), device=device))
    assert torch.equal(widened(weight), values.double())


def test_every_float12_code(widened, device):
    """Beside a 1, they are the bfloat16 values under 2 that are multiples of 2 ** -21."""
    values = all_bits(torch.bfloat16, device)
    values = values[(values.abs() < 2) & (values.double() * 2**21 % 1 == 0)]
    assert len(values) == 2**12
    values = everywhere(values, k=33)
    values[:, -1] = 1
    assert torch.equal(widened(cubinet.pack_weight(values, "float12")), values.double())


def mxfp4_below(distances, top, device):
    """Every code, in a group whose scale is each distance in octaves below its row's largest, 2 ** top."""
    codes = everywhere(torch.arange(16, dtype=torch.uint8, device=device), n=len(distances), k=64)[: len(distances)]
    exponents = torch.tensor([[top, top - distance] for distance in distances], device=device)
    scales = (exponents + 127).byte().view(E8M0)
    return Sample({"values": codes, "format": "mxfp4", "scales": scales, "group_size": 32})


def test_mxfp4_is_exact_but_far_below_its_rows_largest_scale_in_float16(widened, device):
    weight = mxfp4_below(range(100), 12, device)
    error = (widened(weight.pack()) - weight.truth).abs().amax(1)
    if widened.dtype == torch.float16:
        assert not error[:24].any() and error[24:].all() and error.max() == 2**12 * 2**-25
    else:
        assert not error.any()


def test_mxfp4_takes_the_least_and_the_largest_scale(device):
    lowest, highest = mxfp4_below(range(8), -120, device), mxfp4_below(range(255), 127, device)
    assert torch.equal(lowest.pack().unpack().double(), lowest.truth)
    error = (highest.pack().unpack().double() - highest.truth)[:, 32:].abs().amax(1)[2:]  # the rest overflow float32
    assert not error[: 133 - 2].any() and error.max() == 2.0 ** (127 - 134)


def test_mxfp4s_codes_are_e2m1(device):
    codes = torch.arange(16, dtype=torch.uint8, device=device)[None]
    weight = cubinet.pack_weight(codes, "mxfp4", scales=torch.ones(1, 1, device=device).to(E8M0))
    assert weight.unpack().tolist() == [E2M1]


def test_float12s_bound_holds_for_every_bfloat16_beside_any_largest(device):
    values = all_bits(torch.bfloat16, device)
    largest = [0, 2.0**-133, 2.0**-127, 2.0**-126, 2.0**-113, 1e-20, 1, 1.99, 3e4, torch.finfo(torch.bfloat16).max]
    largest = torch.tensor(largest, device=device).bfloat16()[:, None]
    rows = torch.where(values.abs() <= largest, values, 0)
    error = (cubinet.pack_weight(rows, "float12").unpack().double() - rows.double()).abs()
    assert not error[rows.double().abs() >= 2.0**-14 * largest.double()].any()
    assert (error <= 2.0**-22 * largest.double()).all()
    assert error[6].max() == 2.0**-22  # so no smaller bound is true


def test_float12_loses_nothing_more_when_it_is_packed_again(device):
    values = (torch.randn(64, 256, device=device) * torch.logspace(-9, 0, 256, device=device)).bfloat16()
    once = cubinet.pack_weight(values, "float12").unpack()
    assert not torch.equal(once, values.float())
    assert torch.equal(cubinet.pack_weight(once.bfloat16(), "float12").unpack(), once)


def test_float12_rows_of_any_size_are_multiplied(k, device):
    sizes = torch.tensor([0, 2.0**-120, 2.0**-30, 1, 2.0**40, 2.0**118], device=device)[:, None]
    values = (torch.randint(-255, 256, (6, 40), device=device) * sizes).bfloat16()
    identity = torch.eye(40, dtype=torch.bfloat16, device=device)
    assert torch.equal(k.linear(identity, cubinet.pack_weight(values, "float12")).T, values)


@pytest.mark.parametrize(("format", "group_size"), PACKINGS)
@pytest.mark.parametrize(("shape", "gated"), [((1, 1), False), ((67, 300), False), ((3, 42, 257), True)], ids=str)
def test_unpack_gives_the_values_in_their_order(device, format, group_size, shape, gated):
    given = sample(format, shape, device, group_size)
    if "scales" in given.arguments and format != "mxfp4":  # with all of a float32's bits, and of either sign
        given.arguments["scales"] = torch.randn(given.arguments["scales"].shape, device=device)
    weight = given.pack(gated=gated)
    assert (weight.format, weight.shape, weight.gated, weight.device.type) == (format, shape, gated, device)
    torch.testing.assert_close(weight.unpack(), given.truth.float(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("format", "shape"), [("int4", (50257, 96)), ("mxfp4", (130, 2880)), ("float12", (2112, 2112))], ids=str
)
def test_real_extents_that_take_several_passes(device, format, shape):
    given = sample(format, shape, device)
    assert torch.equal(given.pack(gated=shape[0] % 2 == 0).unpack().double(), given.truth)


@pytest.mark.parametrize("shape", [(300, 192), (2, 258, 400), (100, 64)], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_fp8_blocks(device, shape, gated):
    *experts, n, k = shape
    values = torch.randn(shape, device=device).to(F8)
    scales = torch.rand(*experts, -(-n // 128), -(-k // 128), device=device)
    rows, columns = (torch.arange(count, device=device) // 128 for count in (n, k))
    weight = cubinet.pack_weight(values, "float8_e4m3fn", scales=scales, gated=gated)
    assert torch.equal(weight.unpack(), values.float() * scales[..., rows[:, None], columns])


@pytest.mark.parametrize("format", GROUP_SIZES)
@pytest.mark.parametrize(
    "relaid",
    [
        lambda bits: bits.mT.contiguous().mT,
        lambda bits: bits.repeat_interleave(2, -1)[..., 1::2],
        lambda bits: bits[:1].expand_as(bits),
    ],
    ids=["transposed", "stepped", "broadcast"],
)
def test_arguments_may_have_any_strides_and_are_left_as_they_were(device, format, relaid):
    given = sample(format, (2, 70, 320), device)
    bits = {}
    for name, tensor in given.arguments.items():
        if isinstance(tensor, torch.Tensor):
            bits[name] = relaid(tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")))
            given.arguments[name] = bits[name].view(tensor.dtype)
    before, truth = {name: each.clone() for name, each in bits.items()}, given.truth
    assert torch.equal(given.pack().unpack().double(), truth)
    assert all(torch.equal(bits[name], before[name]) for name in bits)


@pytest.mark.parametrize(
    ("format", "group_size", "bits"),
    [
        ("int4", 128, 4.3125),
        ("int4", 64, 4.625),
        ("int4", 32, 5.25),
        ("int4", None, 4.0625),
        ("int8", None, 8),
        ("float8_e4m3fn", 128, 8.25),
        ("mxfp4", 32, 4.25),
        ("float12", None, 12),
    ],
)
def test_the_memory_is_as_documented(format, group_size, bits):
    weight = sample(format, (4096 - 63, 1024 - 127), "meta", group_size).pack()
    assert weight.nbytes == 4096 * (1024 * bits / 8 + 4)
