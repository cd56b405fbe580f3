"""Counts the calls that a loader sees, and turns them into a manifest."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from cubinet.errors import ArgumentError
from cubinet.format.schema import Graph
from cubinet.format.view import View
from cubinet.ops.gemm.problem import GemmProblem
from cubinet.selection.device import Device
from cubinet.selection.problem import Problem

MAX_COUNTED = 16384
_OTHERS = "all other problems"


class Stats(NamedTuple):
    """Calls by problem. Replays of a CUDA graph are not calls."""

    hits: dict[str, int]
    misses: dict[str, int]


class Seen(NamedTuple):
    op: str
    options: tuple[Any, ...]
    problem: Problem
    device: Device


class Counts:
    def __init__(self) -> None:
        self._tallies: dict[tuple[str, bool], list[int]] = {}

    def tally(self, description: str, *, is_hit: bool) -> list[int]:
        """A list of one number, for launches to add to."""
        is_full = len(self._tallies) >= MAX_COUNTED and (description, is_hit) not in self._tallies
        return self._tallies.setdefault((_OTHERS if is_full else description, is_hit), [0])

    def stats(self) -> Stats:
        tallies = [*self._tallies.items()]
        return Stats(
            *({name: count for (name, hit), (count,) in tallies if hit == wanted and count} for wanted in (True, False))
        )


def toml_table(kind: str, keys: Mapping[str, Any]) -> str:
    return "\n".join(
        [f"[[{kind}]]", *(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items())]
    )


def _workload(seen: Seen) -> dict[str, Any] | None:
    """The keys, but for M, of the workload that makes the same call, if one can."""
    problem = seen.problem
    if not isinstance(problem, GemmProblem) or seen.op not in ("linear", "gated_linear") or problem.repacked:
        return None
    if problem.batches != 1 or problem.b != View.of(problem.b.shape, (0, 1, problem.k), problem.out.dtype):
        return None
    keys = {"op": seen.op, "dtype": problem.a.dtype, "shape": [problem.n, problem.k], "bias": "bias" in problem.bound}
    return keys | {"activation": problem.picked["activation"]}


class Log:
    """The distinct calls made while recording, misses included."""

    def __init__(self, epilogues: Mapping[str, Graph]) -> None:
        self._epilogues = epilogues
        self._seen: dict[Any, Seen] = {}

    def add(self, seen: Seen) -> None:
        if not seen.problem.is_empty:
            self._seen.setdefault((seen.op, seen.options, *seen.problem.views, seen.device), seen)

    @property
    def problems(self) -> list[str]:
        return [f"{seen.op}: {seen.problem}" for seen in [*self._seen.values()]]

    def write(self, path: str | os.PathLike[str]) -> None:
        """Save a manifest that serves them all. The graph of a user's epilogue goes in a file beside it."""
        path, entries, workloads = Path(path), set(), dict[str, set[int]]()
        for seen in [*self._seen.values()]:
            entries.add(self._entry(seen, path))
            if keys := _workload(seen):
                workloads.setdefault(toml_table("workload", keys), set()).add(seen.problem.m)  # type: ignore[attr-defined]
        if not entries:
            raise ArgumentError("no call was recorded, so there is no manifest to write")
        _write_lines(path, [*sorted(entries), *(f"{table}\nm = {sorted(m)}" for table, m in sorted(workloads.items()))])

    def _entry(self, seen: Seen, path: Path) -> str:
        problem, target = seen.problem, seen.device.target
        if obstacle := "Cubinet has no kernels for this GPU" if target is None else problem.obstacle(target):
            return f"# Left out: {obstacle}."
        keys: dict[str, Any] = {"name": "recorded", "arch": target} | problem.manifest_entry()
        _, is_users, name = keys.get("epilogue", "").rpartition(":")
        if is_users:
            file = path.with_name(f"{path.stem}.{name.encode().hex() if not name.isidentifier() else name}.json")
            file.write_bytes(msgspec.json.encode(self._epilogues[name]))
            keys["epilogue"] = file.name
        return toml_table(problem.op, keys)


def _write_lines(path: Path, blocks: Iterable[str]) -> None:
    path.write_text("\n\n".join(["# The calls that `kernels.record()` saw.", *blocks]) + "\n", encoding="utf-8")
