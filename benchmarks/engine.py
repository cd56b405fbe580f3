"""Whole models in vLLM, with and without the plugin. Prints a line of JSON for each result, as it comes.

All engines start at once, with cold caches. Then they take turns at each measurement, in rotating order.
"""

import argparse
import json
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from benchmarks import engine_process
from benchmarks.engine_process import BATCHES, PREFILL, STEPS, Setup, Work, decoding

CATALOG = json.loads(Path(__file__).with_name("engine_models.json").read_text())
# DeepGEMM's warm-up takes minutes. Without it the same kernels run, and each is compiled when first needed.
UNWARMED = "stock-without-warm-up"


class Engine:
    """The parent's side of `engine_process.serve`."""

    def __init__(self, case: str, name: str, setup: Setup, folder: Path, logs: Path) -> None:
        self.case, self.name, self.folder = case, name, folder
        self.log = logs / f"{case}.{name}.log"
        self.pipe, its_end = multiprocessing.Pipe()
        arguments = setup, folder, self.log, its_end
        self.process = multiprocessing.get_context("spawn").Process(target=engine_process.serve, args=arguments)
        self.process.start()
        its_end.close()
        self.started_at: float | None = None
        self.ready_s: float | None = None
        self.is_warm = self.is_stopped = False
        self.times: dict[Work, list[float]] = defaultdict(list)

    def report(self, **results: Any) -> None:
        print(json.dumps({"case": self.case, "engine": self.name, **results}), flush=True)

    def waited_s(self) -> float:
        """How long it has been starting. Imports do not count."""
        return 0 if self.started_at is None else time.monotonic() - self.started_at

    def hear_of_start(self) -> None:
        message = self._receive()
        if self.is_stopped:
            return
        if self.started_at is None:
            self.started_at = time.monotonic()
        elif self.ready_s is None:
            self.ready_s = message
            self.report(ready_s=round(message, 1), compiled_gemms=engine_process.compiled_gemms(self.folder))
        else:
            self.is_warm = True

    def ask(self, work: Work) -> Any:
        """None if the engine has failed."""
        if self.is_stopped:
            return None
        self.pipe.send(work)
        return self._receive()

    def _receive(self) -> Any:
        try:
            return self.pipe.recv()
        except EOFError:
            self.report(failed=self.log.read_text().splitlines()[-25:], log=str(self.log))
            self.stop()

    def give_up(self) -> None:
        compiled = engine_process.compiled_gemms(self.folder)
        self.report(not_ready_after_s=round(self.waited_s(), 1), compiled_gemms=compiled)
        self.stop()

    def stop(self) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            with suppress(ProcessLookupError):  # it has no group yet, or none left
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()

    def results(self) -> dict[str, float]:
        """In ms."""
        typical = {work: statistics.median(times) for work, times in self.times.items()}
        results = {}
        for batch in BATCHES:
            short, long = decoding(batch)
            results[f"step_{batch}"] = (typical[long] - typical[short]) / STEPS
        return results | {"prefill": typical[PREFILL]}


def setups(case: str, options: argparse.Namespace) -> Iterator[tuple[str, Setup]]:
    model, _, format = case.partition(".")
    config = CATALOG["models"][model] | CATALOG["formats"][format]
    if format != "fp8-block" or options.patience:
        yield "stock", Setup(config, {}, {})
    if format == "fp8-block":
        yield UNWARMED, Setup(config, {}, {"VLLM_DEEP_GEMM_WARMUP": "skip"})
    settings = {"bundle": options.bundles, "on_miss": "raise"}
    plugin = {"additional_config": {"cubinet": settings}}
    yield "cubinet", Setup(config, plugin, {})
    if format == "bfloat16":
        yield "float12", Setup(config, {"additional_config": {"cubinet": settings | {"weights": "float12"}}}, {})
    for name, arguments in options.also:
        yield name, Setup(config, plugin | json.loads(arguments), {})


def start(engines: list[Engine], options: argparse.Namespace) -> None:
    """Wait until each engine is warm, has failed, or has run out of time."""
    plugins = {engine.case: engine for engine in engines if engine.name == "cubinet"}
    has_stand_in = {engine.case for engine in engines if engine.name == UNWARMED}

    def allowed_s(engine: Engine) -> float:
        ours = plugins[engine.case].ready_s
        if ours and engine.name == "stock" and engine.case in has_stand_in and engine.ready_s is None:
            return min(options.deadline, options.patience * ours)
        return options.deadline

    while starting := [engine for engine in engines if not (engine.is_warm or engine.is_stopped)]:
        heard = wait([engine.pipe for engine in starting], timeout=0.5)
        for engine in starting:
            if engine.pipe in heard:
                engine.hear_of_start()
            elif engine.waited_s() > allowed_s(engine):
                engine.give_up()


def compare(engines: list[Engine], rounds: int) -> None:
    """Of one case. Whichever runs first meets the cooler GPU, so the order rotates."""
    works = [*(work for batch in BATCHES for work in decoding(batch)), *[PREFILL] * 3]
    for turn in range(rounds):
        for position, work in enumerate(works):
            first = (turn + position) % len(engines)
            for engine in engines[first:] + engines[:first]:
                engine.times[work].append(engine.ask(work))

    results = {engine: engine.results() for engine in engines if not engine.is_stopped}
    stock = next((times for engine, times in results.items() if engine.name in ("stock", UNWARMED)), {})
    for engine, times in results.items():
        engine.report(
            ms={name: round(time, 3) for name, time in times.items()},
            speedup={name: round(time / times[name], 3) for name, time in stock.items()},
            compiled_gemms=engine_process.compiled_gemms(engine.folder),
        )


def profile(engine: Engine, batch: int) -> None:
    """A batch of 0 stands for prefill."""
    work = engine_process.profiled(batch) if batch else PREFILL._replace(is_profiled=True)
    if kernels := engine.ask(work):
        engine.report(profile=f"step_{batch}" if batch else "prefill", kernels=kernels)


def parsed() -> argparse.Namespace:
    cases = [f"{model}.{format}" for model in CATALOG["models"] for format in CATALOG["formats"]]
    parser = argparse.ArgumentParser("python -m benchmarks.engine", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="+", choices=cases, help="their engines must fit the GPU together")
    add("--bundles", nargs="+", default=["artifacts", "build/test-bundle"])
    add("--rounds", type=int, default=4)
    add("--deadline", type=float, default=600, help="seconds that any engine may take to start")
    add(
        "--patience",
        type=float,
        default=2.1,
        help="give up on DeepGEMM's warm-up after this many times the plugin's start; 0 leaves that engine out",
    )
    add("--profile", type=int, nargs="+", default=[], metavar="BATCH", help="list the busiest kernels; 0 is prefill")
    add(
        "--also",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "JSON"),
        help="a further engine with the plugin, and these arguments for vllm.LLM",
    )
    add("--logs", type=Path, default=Path("build/benchmarks"), help="where each engine's own output goes")
    return parser.parse_args()


def main() -> int:
    options = parsed()
    options.logs.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        engines = []
        for case in options.cases:
            for name, setup in setups(case, options):
                folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
                engines.append(Engine(case, name, setup, folder, options.logs))
                cleanup.callback(engines[-1].stop)
        start(engines, options)
        for case in options.cases:
            compare([engine for engine in engines if engine.case == case], options.rounds)
        # Last, since a process is slower once it has been profiled.
        for batch in options.profile:
            for engine in engines:
                profile(engine, batch)
        return any(engine.is_stopped for engine in engines if engine.name != "stock")


if __name__ == "__main__":
    raise SystemExit(main())
