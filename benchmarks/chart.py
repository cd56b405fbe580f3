"""Draws the docs' chart from the linear benchmark: python -m benchmarks.chart linear.json docs/linear.svg"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import pyplot


def draw(results: Path, picture: Path) -> None:
    report, speedups = json.loads(results.read_text()), {}
    for row in report["rows"]:
        if row["phase"] != "other":
            speedups.setdefault(row["m"], []).append(row["times"]["cublas"] / row["times"]["cubinet"])
    figure, axes = pyplot.subplots(figsize=(8, 3.6), layout="constrained")
    columns, layers = [*map(str, speedups)], [*zip(*speedups.values(), strict=True)]
    axes.axhline(1, color="black", linewidth=0.8)
    axes.scatter(columns * len(layers), layers, s=10, color="darkgray", label="a layer")
    axes.plot(columns, [*map(statistics.geometric_mean, speedups.values())], "o-", label="geometric mean")
    axes.set(xlabel="M (tokens)", ylabel="times as fast as cuBLAS", title=f"bfloat16 linear on {report['gpu']}")
    axes.legend()
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
