"""What `pack_weight` takes and refuses, and what a `PackedWeight` allows."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cubinet
from cubinet.ops.packed import form_of
from tests.support import run_python
from tests.weights import PACKINGS, sample

N, K = 70, 256
F8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def group_size_of(weight):
    return form_of(weight.form).packing.group_size


@pytest.mark.parametrize(("format", "group_size"), PACKINGS)
@pytest.mark.parametrize("k", [K, 2880])
def test_the_scales_shape_gives_the_group_size(format, group_size, k):
    assert group_size_of(sample(format, (N, k), "meta", group_size).pack(group_size=None)) == group_size


@pytest.mark.parametrize(("k", "asked", "size"), [(128, None, None), (128, np.int64(128), 128), (96, 96, None)])
def test_one_scale_in_a_row_is_a_group_only_if_asked(k, asked, size):
    assert group_size_of(sample("int4", (N, k), "meta", None).pack(group_size=asked)) == size


def test_a_short_last_group_is_not_guessed(device):
    given = sample("int4", (N, 192), device, 128)
    with pytest.raises(cubinet.ArgumentError, match=r"scales .* groups of 96.* pass that group_size"):
        given.pack(group_size=None)
    assert torch.equal(given.pack().unpack().double(), given.truth)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (N,)])
def test_scales_by_row_may_be_flat_or_single(device, shape):
    codes = sample("int4", (N, K), device).arguments["values"]
    scales, zeros = torch.rand(shape, device=device), torch.randint(0, 16, shape, device=device)
    weight = cubinet.pack_weight(codes, "int4", scales=scales, zeros=zeros)
    assert torch.equal(weight.unpack(), (codes - zeros.reshape(-1, 1)) * scales.reshape(-1, 1))


def last_is(value):
    def spoil(tensor):
        spoiled = tensor.float()
        spoiled[-1, -1] = value
        return spoiled.to(tensor.dtype)

    return spoil


WRONG = [
    ("int4", "format", "int3"),
    ("int4", "format", ["int4"]),
    ("int4", "values", [[1]]),
    ("int4", "values", lambda values: values.int()),
    ("int4", "values", lambda values: values[0]),
    ("int4", "values", lambda values: values[None, None]),
    ("int4", "values", lambda values: values[:, :0]),
    ("int4", "values", lambda values: values.to_sparse()),
    ("int4", "values", last_is(16)),
    ("mxfp4", "values", last_is(255)),
    ("float8_e4m3fn", "values", last_is(math.nan)),
    ("float12", "values", lambda values: values.half()),
    ("float12", "values", last_is(math.nan)),
    ("float12", "values", last_is(-math.inf)),
    ("int4", "scales", None),
    ("int8", "scales", 0.5),
    ("int8", "scales", lambda scales: scales.double()),
    ("int8", "scales", lambda scales: scales.to("meta")),
    ("int8", "scales", lambda scales: scales.T),
    ("int8", "scales", lambda scales: scales[1:]),
    ("int8", "scales", lambda scales: scales.expand(N, 16)),
    ("int8", "scales", lambda scales: scales[:1].expand(1, 2)),
    ("int8", "scales", last_is(math.inf)),
    ("mxfp4", "scales", lambda scales: scales.float()),
    ("mxfp4", "scales", lambda scales: scales[:, :4]),
    ("mxfp4", "scales", last_is(math.nan)),
    ("float12", "scales", torch.ones(N, 1)),
    ("int4", "zeros", lambda zeros: zeros.float()),
    ("int4", "zeros", lambda zeros: zeros[:, :1]),
    ("int4", "zeros", last_is(17)),
    ("int4", "zeros", lambda zeros: last_is(-1)(zeros.int())),
    ("int8", "zeros", torch.zeros(N, 1, dtype=torch.uint8)),
    ("int4", "group_size", 16),
    ("int4", "group_size", -1),
    ("int4", "group_size", 128.0),
    ("int4", "group_size", "row"),
    ("mxfp4", "group_size", K),
    ("float12", "group_size", 128),
]


@pytest.mark.parametrize(("format", "name", "wrong"), WRONG, ids=[f"{format} {name}" for format, name, _ in WRONG])
def test_an_error_names_its_argument(device, format, name, wrong):
    given = sample(format, (N, K), device)
    with pytest.raises(cubinet.ArgumentError, match=rf"^{name} |^\w+ (needs|takes no) {name}"):
        given.pack(**{name: wrong(given.arguments[name]) if callable(wrong) else wrong})


@pytest.mark.parametrize(
    ("format", "scales", "group_size"),
    [("int8", (2, 2), 64), ("int8", (2, 2), K), ("int8", (2,), 128), ("float8_e4m3fn", (1, 2), K)],
)
def test_scales_must_agree_with_the_group_size(format, scales, group_size):
    with pytest.raises(cubinet.ArgumentError, match=r"^scales has shape"):
        sample(format, (2, K), "meta").pack(scales=torch.ones(scales, device="meta"), group_size=group_size)


def test_a_gate_needs_two_halves():
    with pytest.raises(cubinet.ArgumentError, match="values' rows"):
        sample("int4", (N + 1, K), "meta").pack(gated=True)


def test_a_fault_in_an_early_expert_is_not_forgotten(device):
    given = sample("float12", (3, N, K), device)
    given.arguments["values"][0, 0, 0] = math.inf
    with pytest.raises(cubinet.ArgumentError, match="values must be finite"):
        given.pack()


def test_a_parameter_is_packed_under_autograd_and_autocast(device):
    values = torch.nn.Parameter(sample("float12", (N, K), device).arguments["values"])
    with torch.autocast(device, torch.float16):
        unpacked = cubinet.pack_weight(values, "float12").unpack()
    assert torch.equal(unpacked, values.float()) and not unpacked.requires_grad


class PeakMemory(TorchDispatchMode):
    """The most bytes that the results of operators hold at once, without those of `given`."""

    def __init__(self, *given):
        super().__init__()
        self.peak, self._live = 0, {StorageWeakRef(each.untyped_storage()): 0 for each in given}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self._live = {storage: size for storage, size in self._live.items() if not storage.expired()}
        for storage in [each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]:
            self._live.setdefault(StorageWeakRef(storage), storage.nbytes())
        self.peak = max(self.peak, sum(self._live.values()))
        return result


@pytest.mark.parametrize(("format", "n", "k"), [("mxfp4", 2048, 4096), ("float12", 2048, 4096), ("int4", 2**16, 8)])
def test_the_extra_memory_does_not_grow_with_the_weight(device, format, n, k):
    def extra(n):
        row = sample(format, (1, k), device).arguments
        tensors = {name: each.expand(n, -1) for name, each in row.items() if isinstance(each, torch.Tensor)}
        with PeakMemory(*tensors.values()) as memory:
            weight = cubinet.pack_weight(**row | tensors)
        return memory.peak - weight.nbytes

    assert 0 < extra(2 * n) < min(1.05 * extra(n), 128 * 2**20)


def test_it_is_copied_and_moved_but_never_saved(device):
    given = sample("int4", (N, K), device)
    weight = given.pack()
    shallow, deep, moved = copy.copy(weight), copy.deepcopy(weight), weight.to("meta")
    weight.data.zero_()
    assert torch.equal(deep.unpack().double(), given.truth) and not shallow.unpack().any()
    assert moved.unpack().shape == (N, K)
    assert repr(moved) == "PackedWeight(int4, shape=(70, 256), gated=False, device=meta)"
    with pytest.raises(TypeError, match="cannot be saved"):
        torch.save({"weight": weight}, io.BytesIO())


def test_importing_cubinet_loads_no_format():
    code = "import sys, cubinet; print([name for name in sys.modules if name == 'torch' or '.weights' in name])"
    assert run_python(code) == "[]\n"
