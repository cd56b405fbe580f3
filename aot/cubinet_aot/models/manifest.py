"""Writes the manifest that serves a model's layers."""

from collections.abc import Sequence
from typing import Any

from cubinet.errors import ArgumentError
from cubinet.format import toml
from cubinet.format.dtypes import ITEMSIZE
from cubinet.ops.gemm.traits import LINEAR_EPILOGUES
from cubinet.ops.workload import Workload
from cubinet.selection.device import Device
from cubinet_aot.manifest.workload import Case

_AWKWARD_M = 3  # what serves an odd number of rows serves any
# Hopper stages an unaligned result through registers that its largest tiles do not have.
_UNALIGNED_TILES = [[8, 64], [16, 64], [32, 64], [64, 128], [128, 128], [128, 192]]
_DEFAULT_LAYOUTS = {("a_layout", "row"), ("b_layout", "column"), ("out_layout", "row")}


def _target(arch: str) -> str:
    if (target := Device.typical(arch).target) is None:
        raise ArgumentError(f"Cubinet has no kernels for {arch}")
    return target


def _gemm(case: Case, target: str) -> dict[str, Any]:
    keys: dict[str, Any] = case._replace(m=_AWKWARD_M).problem().manifest_entry()
    keys = {key: value for key, value in keys.items() if (key, value) not in _DEFAULT_LAYOUTS}
    if keys.get("epilogue") in LINEAR_EPILOGUES:
        keys["epilogue"] = "linear"  # one set of artifacts for bias, activation and residual
    is_hopper = target == "sm_90a" and ITEMSIZE[case.workload.dtype] == 2 and "alignment" not in keys
    if not is_hopper:
        keys.pop("out_alignment", None)  # the warp family writes any result
    elif "out_alignment" in keys:
        keys |= {"family": "warp"} if case.workload.op == "gated_linear" else {"tile": _UNALIGNED_TILES}
    traits = {"row-major": case.workload.b_layout == "row", "unaligned": "alignment" in keys or "out_alignment" in keys}
    name = "-".join([keys.get("epilogue", "plain"), *(trait for trait, applies in traits.items() if applies)])
    return {"name": name, "arch": target} | keys


def _workload(case: Case) -> dict[str, Any]:
    return {"name": case.name, **case.workload.spelled(), "m": {"from": 1, "to": case.m}}


def text(title: str, cases: Sequence[Case], archs: Sequence[str], notes: Sequence[str] = ()) -> str:
    """Each case stands for every M up to its own. Layers that make the same call share an entry."""
    names: dict[tuple[Workload, int], dict[str, None]] = {}
    for case in cases:
        case.problem()  # refuses sizes past the loader's limits
        names.setdefault((case.workload, case.m), {})[case.name] = None
    layers = [Case(", ".join(each), workload, m) for (workload, m), each in names.items()]
    gemms = dict.fromkeys(toml.table("gemm", _gemm(case, _target(arch))) for arch in archs for case in layers)
    workloads = [toml.table("workload", _workload(case)) for case in layers]
    header = f"# The linear layers of {title}. A shape is [N, K] on each GPU, and M counts tokens."
    header += "".join(f"\n# {note}" for note in notes)
    return "\n\n".join([header, *gemms, *workloads]) + "\n"
