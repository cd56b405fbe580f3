"""Chooses an artifact: enumerate, filter, score. A pure function of problem, device and metadata."""

from collections.abc import Hashable

from cubinet.errors import NoKernelError
from cubinet.format.bundle import Catalog
from cubinet.format.dtypes import copied_as
from cubinet.format.schema import Artifact, group_name
from cubinet.runtime.traffic import toml_table
from cubinet.selection.device import Device
from cubinet.selection.problem import Choice, Problem, Ranker, adds_alike

_REPACK_LAUNCH = 2.5  # µs for each copy, on top of its bytes


def _cost(choice: Choice) -> float:
    return choice.cost


class Selector:
    def __init__(self, catalog: Catalog, *, batch_invariant: bool = False) -> None:
        self.catalog, self.batch_invariant = catalog, batch_invariant
        self._rankers: dict[tuple[Hashable, Device], Ranker] = {}

    def _ranker(self, problem: Problem, device: Device) -> Ranker:
        if (ranker := self._rankers.get(key := (problem.traits, device))) is None:
            group = self.catalog.group(problem.group)
            accepting = [each for each in group if not device.refusal(each) and not problem.refusals(each)]
            # Of two that cost the same the first wins: that for torch's own CUDA runtime, then the newer chip's.
            accepting.sort(key=lambda each: (device.runtimes.index(each.toolchain.cuda), each.arch != device.target))
            ranker = self._rankers[key] = problem.ranker(accepting, device, batch_invariant=self.batch_invariant)
        return ranker

    def _candidates(self, problem: Problem, device: Device, *, only_best: bool) -> list[Choice]:
        def found(problem: Problem) -> list[Choice]:
            ranker = self._ranker(problem, device)
            return [best] if only_best and (best := ranker.best(problem)) else ranker.choices(problem)

        direct = found(problem)
        # An alternative only makes a served call faster; it never hides a miss.
        if not direct or not (alternative := problem.alternative()):
            return sorted(direct, key=_cost)
        other, moved = alternative
        extra = len(other.repacked) * _REPACK_LAUNCH + 1.5 * moved / device.bandwidth
        indirect = [choice._replace(cost=choice.cost + extra) for choice in found(other)]
        if self.batch_invariant and indirect and not adds_alike(indirect[0].artifact, direct[0].artifact):
            # Which is cheaper depends on M.
            direct = []
        return sorted(direct + indirect, key=_cost)

    def _tuned(self, problem: Problem, device: Device) -> Choice | None:
        tables = self.catalog.tuning(device.name)
        return self._ranker(problem, device).tuned(problem, tables) if tables else None

    def choices(self, problem: Problem, device: Device) -> list[Choice]:
        """Every way to run the problem, best first."""
        found, tuned = self._candidates(problem, device, only_best=False), self._tuned(problem, device)
        return [tuned, *(choice for choice in found if choice[1:4] != tuned[1:4])] if tuned else found

    def choose(self, problem: Problem, device: Device) -> Choice:
        if tuned := self._tuned(problem, device):
            return tuned
        if not (found := self._candidates(problem, device, only_best=True)):
            raise NoKernelError(self._miss(problem, device))
        return found[0]

    def copies(self, dtype: str, device: Device) -> bool:
        """Whether some artifact copies any view of this dtype."""
        group = self.catalog.group(group_name("copy", *copied_as(dtype, dtype)))
        return any(each.design.schedule == "elements" and not device.refusal(each) for each in group)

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
                reasons = [reason for reason in (device.refusal(artifact), *problem.refusals(artifact)) if reason]
                found += [(artifact, reasons)] if reasons else []
        return sorted(found, key=lambda pair: (pair[0].group != problem.group, len(pair[1])))

    def _miss(self, problem: Problem, device: Device) -> str:
        lines = [f"no artifact serves this {problem} on sm_{device.capability}."]
        if rejections := self._rejections(problem, device):
            artifact, reasons = rejections[0]
            lines.append(f"The nearest is {artifact.name}, but {'; '.join(reasons)}.")
        if device.target is None:
            return "\n".join([*lines, "Cubinet has no kernels for this architecture."])
        if obstacle := problem.obstacle(device.target):
            return "\n".join([*lines, f"No manifest can serve it: {obstacle}."])
        entry = {"name": "missing", "arch": device.target} | problem.manifest_entry()
        return "\n".join(
            [*lines, "A bundle built with this manifest entry would serve it:", "", toml_table(problem.op, entry)]
        )


def _describe(choice: Choice) -> str:
    cluster = f", in clusters of {' × '.join(map(str, choice.schedule[:3]))}" if choice.schedule else ""
    return choice.artifact.name + cluster + f", estimated at {choice.cost:.1f} µs" * bool(choice.cost)
