"""bfloat16 `linear` beside cuBLAS and the read floor, and the cost model beside the best artifact."""

from functools import partial

import cubinet
from benchmarks.limits import readers
from benchmarks.report import LINEAR_SHAPES, SHAPES, Report
from cubinet_aot.manifest.workload import Case
from cubinet_aot.tune.trial import Trial

# Layers of Gemma 2 9B, Phi-3 mini, Qwen3 32B (two-way parallel), Llama 3.2 1B and BERT large. None is tuned.
OTHER_SHAPES = [
    (3584, 4096), (28672, 3584), (3584, 14336), (9216, 3072), (3072, 8192), (5120, 5120),
    (25600, 5120), (5120, 12800), (3072, 2048), (2048, 8192), (1024, 4096),
]  # fmt: skip
OTHER_M = [3, 24, 48, 100, 200, 384, 700, 1500, 3000]


def against_cublas(report: Report) -> None:
    invariant, floors = cubinet.load(*report.bundles, batch_invariant=True), readers()
    for phase, values in SHAPES["m"].items():
        for shape in LINEAR_SHAPES:
            for m in values:
                trial = Trial(Case.of(shape, m))
                contenders = {"cublas": trial.peers()[0], "cubinet": trial.contender(report.kernels.linear)}
                contenders["invariant"] = trial.contender(invariant.linear)
                for i, read in enumerate(floors if phase == "decode" else ()):
                    contenders[f"floor/{i}"] = partial(trial.with_weights, read)
                report.measure(contenders, trial.launches, phase=phase, m=m, n=shape[0], k=shape[1])
        report.ratio(f"{phase}, to cuBLAS", "cublas", lambda row: row["phase"] == phase)
        report.ratio(f"{phase}, batch-invariant to default", "cubinet", lambda row: row["phase"] == phase, "invariant")
    for size in (16, 100):
        report.ratio(f"decode from {size} MB, to the floor", "floor", lambda row: row["n"] * row["k"] * 2 >= size * 1e6)


def cost_model(report: Report) -> None:
    for shape in OTHER_SHAPES:
        for m in OTHER_M:
            trial = Trial(Case.of(shape, m))
            plans = report.kernels.plans("linear", **trial.keywords())
            plans = [plan for plan in plans if plan.estimate < 2 * plans[0].estimate][:32]
            screening = report.measure({str(i): trial.contender(plan) for i, plan in enumerate(plans)}, trial.launches)
            report.rows.pop()
            # The least of many noisy times is too low, so the winner is timed afresh.
            best = plans[int(min(screening["times"], key=screening["times"].get))]
            contenders = {"best": trial.contender(best), "cubinet": trial.contender(report.kernels.linear)}
            report.measure(
                contenders | {"cublas": trial.peers()[0]}, trial.launches, phase="other", m=m, n=shape[0], k=shape[1]
            )
    report.ratio("other shapes, to the best artifact", "best", lambda row: True)
    report.ratio("other shapes, to cuBLAS", "cublas", lambda row: row["phase"] == "other")


if __name__ == "__main__":
    report = Report("linear", __doc__)
    against_cublas(report)
    cost_model(report)
    report.write()
