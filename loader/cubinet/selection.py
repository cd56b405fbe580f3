"""Chooses an artifact: enumerate, filter, score. A pure function of problem, device and metadata."""

import json
from collections.abc import Hashable

from cubinet.bundle import Catalog
from cubinet.device import Device
from cubinet.errors import NoKernelError
from cubinet.problems.base import Choice, Problem
from cubinet.schema import Artifact

_REPACK_LAUNCH = 2.5  # µs for each copy, on top of its bytes


def _cost(choice: Choice) -> float:
    return choice.cost


class Selector:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._accepting: dict[tuple[Hashable, Device], list[Artifact]] = {}

    def accepting(self, problem: Problem, device: Device) -> list[Artifact]:
        """The artifacts that can serve the problem as it is, those for the preferred CUDA runtime first."""
        key = problem.traits, device
        if (found := self._accepting.get(key)) is None:
            group = self.catalog.group(problem.group)
            found = [each for each in group if not device.refusal(each) and not problem.refusals(each)]
            found.sort(key=lambda each: device.runtimes.index(each.toolchain.cuda))
            self._accepting[key] = found
        return found

    def choices(self, problem: Problem, device: Device, *, only_best: bool = False) -> list[Choice]:
        """Every way to run the problem, best first."""
        found = problem.choices(self.accepting(problem, device), device, only_best=only_best)
        if alternative := problem.alternative():
            other, moved = alternative
            extra = len(other.repacked) * _REPACK_LAUNCH + 2 * moved / device.bandwidth
            direct = {choice.artifact.id for choice in found}
            artifacts = [each for each in self.accepting(other, device) if each.id not in direct]
            found += [
                each._replace(cost=each.cost + extra)
                for each in other.choices(artifacts, device, only_best=only_best)
            ]
        return sorted(found, key=_cost)

    def choose(self, problem: Problem, device: Device) -> Choice:
        if not (found := self.choices(problem, device, only_best=True)):
            raise NoKernelError(self._miss(problem, device))
        return found[0]

    def ranking(self, problem: Problem, device: Device) -> list[Choice]:
        """Each artifact's best choice, best first."""
        best: dict[str, Choice] = {}
        for choice in self.choices(problem, device):
            best.setdefault(choice.artifact.id, choice)
        return list(best.values())

    def explain(self, problem: Problem, device: Device) -> str:
        if problem.is_empty:
            return f"{problem}: the result is empty, so nothing is launched"
        if not (ranking := self.ranking(problem, device)):
            return self._miss(problem, device)
        best, *others = ranking
        decider = f"the tuning table for {device.name}" if best.tuned else "the cost model"
        lines = [f"{problem} on sm_{device.capability}", f"chosen by {decider}: {_describe(best)}"]
        if best.problem.repacked:
            lines.append(f"  after repacking {', '.join(problem.names[i] for i in best.problem.repacked)}")
        if others:
            lines += ["slower:", *(f"  {_describe(choice)}" for choice in others)]
        ranked = {choice.artifact.id for choice in ranking}
        rejected: dict[str, list[str]] = {}
        for artifact, reasons in self._rejections(problem, device):
            if artifact.id not in ranked:
                rejected.setdefault(reasons[0], []).append(artifact.name)
        if rejected:
            lines.append("rejected:")
            for reason, (name, *more) in rejected.items():
                lines.append(f"  {name}{f' and {len(more)} more' if more else ''}: {reason}")
        return "\n".join(lines)

    def _rejections(self, problem: Problem, device: Device) -> list[tuple[Artifact, list[str]]]:
        """Artifacts of the same operation that refuse the problem, the nearest first."""
        found = []
        for artifact in self.catalog.artifacts():
            if artifact.op == problem.op:
                reasons = [
                    reason for reason in (device.refusal(artifact), *problem.refusals(artifact)) if reason
                ]
                found += [(artifact, reasons)] if reasons else []
        return sorted(found, key=lambda pair: (pair[0].group != problem.group, len(pair[1])))

    def _miss(self, problem: Problem, device: Device) -> str:
        lines = [f"no artifact serves this {problem} on sm_{device.capability}."]
        if rejections := self._rejections(problem, device):
            artifact, reasons = rejections[0]
            lines.append(f"The nearest is {artifact.name}, but {'; '.join(reasons)}.")
        if device.target is None:
            return "\n".join([*lines, "Cubinet has no kernels for this architecture."])
        entry = {"name": "missing", "arch": device.target} | problem.manifest_entry()
        keys = (f"{key} = {json.dumps(value)}" for key, value in entry.items())
        return "\n".join(
            [
                *lines,
                "A bundle built with this manifest entry would serve it:",
                "",
                f"[[{problem.op}]]",
                *keys,
            ]
        )


def _describe(choice: Choice) -> str:
    return f"{choice.artifact.name}, about {choice.cost:.1f} µs, {choice.schedule}"
