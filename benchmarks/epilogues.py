"""Fused bias + activation and the SiLU gate, beside our plain GEMM, eager torch and `torch.compile` with autotuning."""

import torch
from torch.nn import functional

from benchmarks.report import LINEAR_SHAPES, SHAPES, Report
from cubinet_aot.manifest.workload import Case
from cubinet_aot.tune.trial import Trial

COMPILED = [(2048, (6144, 1024)), (2048, (6144, 4096))]


def bias_gelu(x, weight, bias):
    return functional.gelu(functional.linear(x, weight, bias))


def gate(x, weight):
    gates, ups = functional.linear(x, weight).chunk(2, -1)
    return functional.silu(gates) * ups


def measure(report: Report, name: str, case: Case) -> None:
    trial, (n, k) = Trial(case), case.workload.shape
    plain = torch.empty(case.m, n, dtype=torch.bfloat16, device="cuda")
    contenders = {
        "cubinet": trial.contender(getattr(report.kernels, case.workload.op)),
        "plain": lambda launch: report.kernels.linear(*trial.inputs(launch)[:2], out=plain),
        "eager": trial.peers()[0],
    }
    if report.compiles and name in ("bias + gelu", "gate") and (case.m, case.workload.shape) in COMPILED:
        compiled = torch.compile(
            bias_gelu if case.workload.bias else gate, mode="max-autotune-no-cudagraphs", dynamic=False
        )
        contenders["compiled"] = lambda launch: compiled(*trial.inputs(launch))
    report.measure(contenders, trial.launches, epilogue=name, m=case.m, n=n, k=k)


if __name__ == "__main__":
    report = Report("epilogues", __doc__)
    fusions = {f"bias + {name}": {"bias": True, "activation": name} for name in ("relu", "gelu", "silu")}
    for name, options in (fusions | {"gate": {"op": "gated_linear"}}).items():
        for shape in LINEAR_SHAPES:
            for m in SHAPES["m"]["prefill"]:
                measure(report, name, Case.of(shape, m, **options))
        for peer in ("plain", "eager", "compiled"):
            report.ratio(f"{name}, to {peer}", peer, lambda row: row["epilogue"] == name)
    for peer in ("plain", "eager"):
        report.ratio(f"bias + activation, to {peer}", peer, lambda row: row["epilogue"] in fusions)
    report.write()
