"""A format is one class and its place in `FORMATS`: this file adds one, in a process of its own, and uses it."""

import sys
from pathlib import Path

from cubinet.format.weights.base import Encoded, Piece, WeightFormat, both
from cubinet.format.weights.formats import FORMATS


class Float8E5M2(WeightFormat):
    """A code is the upper byte of a float16."""

    name, bits, values_dtype = "float8_e5m2", 8, "float8_e5m2"
    group_sizes = (None, 32)
    pieces = tuple((Piece(pair // 2, 8 * (pair % 2), 0xFF00),) for pair in range(4))
    widening_cost = 14

    def encode(self, given, torch):
        return Encoded(given.values.view(torch.uint8).int() << 8, given.scales)

    def value(self, pair, prepared, pairs):
        if pairs.dtype == "float16":
            return pair
        moved = pairs.merge(pair >> 3, both(0x0FE0), pair & both(0x8000))
        return pairs.multiply(moved, pairs.power_of_two(127 - 15))


MANIFEST = """
[[gemm]]
arch = ["sm_90a", "sm_80"]
dtype = ["bfloat16", "float16"]
weights = "e5m2"

[[workload]]
weights = "float8_e5m2"
group_size = ["row", 32]
shape = [248, 64]
m = { from = 1, to = 4096 }
"""


def use_it(folder):
    FORMATS[Float8E5M2.name] = Float8E5M2()  # before the builder is imported, as if it were in the source

    import torch

    import cubinet
    from cubinet.ops.packed import form_of
    from cubinet_aot.manifest import workload
    from cubinet_aot.verify import coverage, samples
    from tests.emulator import Emulator
    from tests.support import synthetic_bundle, write

    emulator, manifest = Emulator(setattr), write(Path(folder, "kernels.toml"), MANIFEST)
    kernels = cubinet.load(synthetic_bundle(Path(folder), manifest))
    assert not coverage.gaps(kernels.catalog, workload.layers([manifest]), [emulator.device])

    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e5m2)
    codes = codes[codes.float().isfinite()]
    values = torch.stack([codes.roll(shift) for shift in range(64)], 1)
    for groups in (1, 2):
        scales = 2.0 ** -torch.randint(0, 4, (len(values), groups))
        weight = cubinet.pack_weight(values, "float8_e5m2", scales=scales)
        expected = values.float() * scales.repeat_interleave(64 // groups, 1)
        assert torch.equal(weight.unpack(), expected)
        for dtype in (torch.bfloat16, torch.float16):
            assert torch.equal(kernels.linear(torch.eye(64, dtype=dtype), weight).T, expected.to(dtype))
        assert samples.packed(form_of(weight.form), "cpu").form == weight.form  # what `tune` and `verify` run on
    print(*sorted({str(artifact.weights) for artifact in emulator.launched}))


def test_it_needs_no_other_change(tmp_path):
    from tests.support import PYTHONPATH, ROOT, run_python

    code = f"from {__name__} import use_it; use_it({str(tmp_path)!r})"
    assert run_python(code, path=":".join([PYTHONPATH, str(ROOT), *sys.path])) == "float8_e5m2 float8_e5m2_g32\n"
