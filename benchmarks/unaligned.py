"""GEMMs that TMA cannot take as they are, float32, and the warp-level family on aligned ones, beside cuBLAS."""

import torch

from benchmarks.report import SHAPES, Report
from cubinet_aot.manifest.workload import Case
from cubinet_aot.tune.timing import launches_for
from cubinet_aot.tune.trial import Trial
from cubinet_aot.verify.samples import random


def vocabularies(report: Report) -> None:
    for n, k in SHAPES["unaligned"]:
        for m in (1, 16, 64, 256, 1024, 4097):
            trial, aligned = Trial(Case.of((n, k), m)), Trial(Case.of((round(n / 8) * 8, k), m))
            contenders = {"cublas": trial.peers()[0], "cubinet": trial.contender(report.kernels.linear)}
            contenders["aligned"] = aligned.contender(report.kernels.linear)
            report.measure(contenders, trial.launches, kind="vocabulary", m=m, n=n, k=k)
    report.ratio("unaligned N from M = 16, to cuBLAS", "cublas", lambda row: row["m"] >= 16)
    report.ratio("unaligned N, to the nearest aligned N", "aligned", lambda row: True)


def float32_layers(report: Report) -> None:
    """Routers of expert models, which often stay in float32, and two plain layers."""
    for kind, tf32 in (("float32 layers", False), ("TF32 layers", True)):
        torch.backends.cuda.matmul.allow_tf32 = tf32
        for n, k in ((256, 7168), (128, 2048), (8, 4096), (3072, 768), (4096, 4096)):
            for m in (1, 16, 64, 256, 2048):
                trial = Trial(Case.of((n, k), m, dtype="float32", tf32=tf32))
                ours = trial.contender(report.kernels.linear)
                report.measure({"cublas": trial.peers()[0], "cubinet": ours}, trial.launches, kind=kind, m=m, n=n, k=k)
        report.ratio(f"{kind}, to cuBLAS", "cublas", lambda row: row["kind"] == kind)
    torch.backends.cuda.matmul.allow_tf32 = False


def product(report: Report, kind: str, a: torch.Tensor, b: torch.Tensor, ours=None) -> None:
    (m, k), n = a.shape, b.shape[1]
    out, ours = torch.empty(m, n, dtype=a.dtype, device="cuda"), ours or report.kernels.gemm
    contenders = {"cublas": lambda _: torch.mm(a, b, out=out), "cubinet": lambda _: ours(a, b, out=out)}
    report.measure(contenders, launches_for(5 + m * n * k / 1e8), kind=kind, m=m, n=n, k=k)


if __name__ == "__main__":
    report = Report("unaligned", __doc__)
    vocabularies(report)
    float32_layers(report)
    for m, n, k in ((16, 4096, 4096), (64, 256, 256), (256, 1024, 1024), (1024, 4096, 1024), (4096, 4096, 4096)):
        product(report, "odd K", random((m, k + 1), "bfloat16"), random((n, k + 1), "bfloat16").T)
        offset = random((m * k + 1,), "bfloat16")[1:].view(m, k)
        product(report, "offset", offset, random((n, k), "bfloat16").T)
        product(report, "float32", random((m, k), "float32"), random((n, k), "float32").T)
        product(report, "row-major B", random((m, k), "bfloat16"), random((k, n), "bfloat16"))
    for size in (4096, 8192):
        a, b = random((size, size), "bfloat16"), random((size, size), "bfloat16").T
        artifact = report.kernels.find("gemm", a, b, where=lambda each: each.family == "warp")[0]
        product(report, "warp-level", a, b, report.kernels.plan("gemm", a, b, artifact=artifact))
    for kind in ("odd K", "offset", "float32", "row-major B", "warp-level"):
        report.ratio(f"{kind}, to cuBLAS", "cublas", lambda row: row["kind"] == kind)
    report.write()
