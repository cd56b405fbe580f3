"""Collects a benchmark's times, and writes them as JSON with a summary of ratios."""

import argparse
import json
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import cubinet
from cubinet_aot.tune.timing import time_interleaved

SHAPES = json.loads(Path(__file__).with_name("shapes.json").read_text())
LINEAR_SHAPES = [tuple(shape) for shapes in SHAPES["linear"].values() for shape in shapes]
Row = dict[str, Any]


class Report:
    """A row holds a case's parameters and `times`, in µs by contender."""

    def __init__(self, name: str, description: str | None) -> None:
        parser = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=description)
        parser.add_argument("bundles", nargs="*", default=["artifacts", "build/test-bundle"])
        parser.add_argument("-o", "--output", type=Path, default=Path("build/benchmarks"))
        parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
        options = parser.parse_args()
        self.bundles, self.compiles = options.bundles, not options.no_compile
        self.kernels, self.path = cubinet.load(*self.bundles), options.output / f"{name}.json"
        self.rows: list[Row] = []
        self.summary: dict[str, Any] = {}
        torch.set_grad_enabled(False)

    def measure(self, contenders: Mapping[str, Callable[[int], Any]], launches: int, **case: Any) -> Row:
        """Contenders named "x/1" and "x/2" are two tries at "x", and the better counts."""
        times: dict[str, float] = {}
        for name, time in zip(contenders, time_interleaved([*contenders.values()], launches, 7), strict=True):
            peer = name.partition("/")[0]
            times[peer] = round(min(time, times.get(peer, time)), 2)
        self.rows.append(case | {"times": times})
        return self.rows[-1]

    def ratio(self, title: str, peer: str, where: Callable[[Row], Any], ours: str = "cubinet") -> None:
        """How many times faster than `peer` the rows that match are."""
        rows = [row for row in self.rows if peer in row["times"] and ours in row["times"] and where(row)]
        if ratios := [row["times"][peer] / row["times"][ours] for row in rows]:
            worst = {key: value for key, value in rows[ratios.index(min(ratios))].items() if key != "times"}
            mean, low, high = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            self.summary[title] = {"geometric_mean": round(mean, 3), "min": round(low, 3), "max": round(high, 3)}
            print(f"{title}: {mean:.3f} ({low:.2f} to {high:.2f}, {len(rows)} cases; worst {worst})")

    def write(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        about = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "summary": self.summary}
        self.path.write_text(json.dumps(about | {"rows": self.rows}, indent=1))
