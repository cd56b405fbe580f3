"""`scaled_gemm` and `grouped_gemm` beside torch's, with the same accumulation, and beside the read floor."""

from functools import partial

import torch

from benchmarks.limits import readers
from benchmarks.report import LINEAR_SHAPES, SHAPES, Report
from cubinet_aot.manifest.workload import Case
from cubinet_aot.tune.timing import launches_for
from cubinet_aot.tune.trial import Trial
from cubinet_aot.verify.samples import random

FP8 = "float8_e4m3fn"
PHASES = {"decode": SHAPES["m"]["decode"], "prefill": SHAPES["m"]["prefill"]}


def scaled(report: Report, kind: str, phase: str, shapes, **options) -> None:
    one, floors = torch.ones((), device="cuda"), readers()
    for n, k in shapes:
        for m in PHASES[phase]:
            trial = Trial(Case.of((n, k), m, op="scaled_gemm", **options))
            contenders = {"cubinet": trial.contender(report.kernels.scaled_gemm)}
            contenders |= zip(["torch"], trial.peers(), strict=False)
            if kind == "FP8" and phase == "decode":
                contenders["tensor-scaled"] = lambda launch: torch._scaled_mm(
                    *trial.inputs(launch)[:2], one, one, out_dtype=torch.bfloat16
                )
            for i, read in enumerate(floors if phase == "decode" and n * k >= 16e6 else ()):
                contenders[f"floor/{i}"] = partial(trial.with_weights, lambda weights, read=read: read(weights.T))
            report.measure(contenders, trial.launches, kind=kind, phase=phase, m=m, n=n, k=k)
    for peer in ("torch", "tensor-scaled", "floor"):
        report.ratio(f"{kind} {phase}, to {peer}", peer, lambda row: (row["kind"], row["phase"]) == (kind, phase))


def routing(tokens: int, experts: int, top_k: int, *, skewed: bool) -> torch.Tensor:
    """Rows for each expert. Skewed routing follows Zipf's law."""
    weights = torch.arange(1.0, experts + 1, device="cuda")[torch.randperm(experts)] ** -float(skewed)
    return torch.multinomial(weights.expand(tokens, -1), top_k).flatten().bincount(minlength=experts)


def grouped(report: Report) -> None:
    floors = readers()
    for experts, n, k, top_k in SHAPES["grouped"]:
        weights = random((experts, n, k), "bfloat16")
        for phase, skewed in (("decode", False), ("prefill", False), ("prefill", True)):
            for tokens in PHASES[phase]:
                counts = routing(tokens, experts, top_k, skewed=skewed)
                used, a = int(counts.count_nonzero()), random((tokens * top_k, k), "bfloat16")
                launches = launches_for(max(used * n * k / 1.5e6, len(a) * n * k / 3e8))
                # Each launch moves on to other experts, so that it finds its weights cold.
                ends = [counts.roll(launch * used).cumsum(0).int() for launch in range(launches)]
                contenders = {
                    "torch": lambda launch: torch._grouped_mm(a, weights.mT, ends[launch]),
                    "cubinet": lambda launch: report.kernels.grouped_gemm(a, weights.mT, ends[launch]),
                }
                for i, read in enumerate(floors if phase == "decode" else ()):
                    contenders[f"floor/{i}"] = lambda launch, read=read: read(
                        weights[launch * used % (experts - used + 1) :][:used]
                    )
                kind = f"grouped {phase}" + ", skewed" * skewed
                report.measure(contenders, launches, kind=kind, phase=phase, tokens=tokens, experts=experts, n=n, k=k)
    for kind in ("grouped decode", "grouped prefill", "grouped prefill, skewed"):
        for peer in ("torch", "floor"):
            report.ratio(f"{kind}, to {peer}", peer, lambda row: row["kind"] == kind)


if __name__ == "__main__":
    report = Report("quantized", __doc__)
    for phase in PHASES:
        scaled(report, "FP8", phase, LINEAR_SHAPES, dtype=FP8)
        scaled(report, "block-scaled", phase, SHAPES["block_scaled"], dtype=FP8, scaling="block")
    scaled(report, "FP8 fast", "prefill", LINEAR_SHAPES, dtype=FP8, fast_accumulate=True)
    scaled(report, "INT8", "prefill", LINEAR_SHAPES, dtype="int8")
    grouped(report)
    report.write()
