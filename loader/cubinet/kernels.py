"""The objects that serving code holds: an open set of bundles, and a plan."""

from __future__ import annotations

import importlib.util
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from cubinet.errors import ArgumentError, BundleError, NoKernelError
from cubinet.format.bundle import Bundle, Catalog
from cubinet.format.dtypes import dtype_name
from cubinet.format.schema import Artifact
from cubinet.ops.methods import DESCRIBERS, Call, Recorder
from cubinet.runtime.launcher import LAUNCHERS, Launch, Launcher, late
from cubinet.runtime.traffic import Counts, Log, Seen, Stats
from cubinet.selection.device import Device
from cubinet.selection.problem import Choice, Problem
from cubinet.selection.selector import Selector
from cubinet.torch.tensors import gpu_of

_KINDS = {**dict.fromkeys(DESCRIBERS, "gemm"), "copy": "copy", "run": "custom"}
_logger = logging.getLogger("cubinet")


class Plan(Launcher):
    """A call with its choice already made. Call it as the operation itself."""

    def __init__(self, owner: Kernels, call: Call, problem: Problem, choice: Choice | None) -> None:
        super().__init__(owner._selector)
        self.artifact = choice.artifact if choice else None
        self.schedule = choice.schedule if choice else None
        self.estimate, self.repacks = (choice.cost, bool(choice.problem.repacked)) if choice else (0.0, False)
        self._owner, self._planned, self._choice = owner, _geometry(call, problem), choice
        self._is_alternative = choice is not None and choice.problem is not problem
        self._run = getattr(self, call.op)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def _bind(self, call: Call, problem: Problem, gpu: int | None) -> tuple[Iterator[Launch], list[int]]:
        for (name, planned), (_, found) in zip(self._planned, _geometry(call, problem), strict=False):
            if planned != found:
                raise ArgumentError(f"the plan was made for {name} {planned}, and got {found}")
        choice, device = self._choice, self._owner._observe(call, problem, gpu)
        if choice is not None:
            name, alternative = choice.artifact.name, self._is_alternative and problem.alternative()
            choice = choice._replace(problem=alternative[0] if alternative else problem)
            if refusal := device.refusal(choice.artifact):
                raise NoKernelError(f"the plan's artifact {name} cannot run: {refusal}")
            if refusals := choice.problem.refusals(choice.artifact):
                raise ArgumentError(f"the plan was made for tensors of another alignment; for {name}, {refusals[0]}")
        return self._owner._launches_of(call, problem, choice, gpu)


def _geometry(call: Call, problem: Problem) -> list[tuple[str, Any]]:
    """What must stay the same between making a plan and running it."""
    options = tuple(dtype_name(each) if hasattr(each, "itemsize") else each for each in call.options)
    views = [(name, view and str(view)) for name, view in zip(problem.names, problem.views, strict=False)]
    return [("the operation", call.op), ("options", options), *views]


class Kernels(Launcher):
    """The operations, served from open bundles. Safe to share between threads."""

    def __init__(self, selector: Selector, *, falls_back: bool = False) -> None:
        super().__init__(selector)
        self._falls_back, self._counts = falls_back, Counts()
        self._logs: tuple[Log, ...] = ()
        self._warned: set[Any] = set()

    def _observe(self, call: Call, problem: Problem, gpu: int | None) -> Device:
        """Tell each recording of a call, and return the device that it is on."""
        device = late("torch.gpu").describe_gpu(gpu)
        for log in self._logs:
            log.add(Seen(call.op, call.options, problem, device))
        return device

    def _bind(self, call: Call, problem: Problem, gpu: int | None) -> tuple[Iterator[Launch], list[int]]:
        device = self._observe(call, problem, gpu)
        try:
            return self._launches_of(call, problem, self._choose(problem, device), gpu)
        except NoKernelError as miss:
            tally = self._counts.tally(f"{call.op}: {problem}", is_hit=False)
            if not self._falls_back or call.op == "run":
                tally[0] += 1
                raise
            if (kind := (problem.traits, device)) not in self._warned:
                self._warned.add(kind)
                _logger.warning("running in torch, because %s", miss)
            return late("torch.binding").in_torch(call, problem, gpu, self.catalog), tally

    def _launches_of(
        self, call: Call, problem: Problem, choice: Choice | None, gpu: int | None
    ) -> tuple[Iterator[Launch], list[int]]:
        binding = late("torch.binding").Binding(problem, choice, gpu, self.catalog, self._repack)
        return binding.launches(call.tensors), self._counts.tally(f"{call.op}: {problem}", is_hit=True)

    def _repack(self, source: Any, target: Any) -> None:
        """By the bundle's own copy if it has one, which is several times faster than torch's."""
        if self._selector.copies(dtype_name(source.dtype), late("torch.gpu").describe_gpu(source.get_device())):
            self.copy(source, out=target)
        else:
            target.copy_(source)

    def stats(self) -> Stats:
        """How many calls were served, and how many missed, by problem."""
        return self._counts.stats()

    @contextmanager
    def record(self) -> Iterator[Log]:
        """Collect the problems of the calls made within, from any thread. `log.write(path)` saves a manifest."""
        log = Log(self.catalog.epilogues)
        with self._lock:
            self._logs = (*self._logs, log)
        # Only a call that is not yet cached is seen, here or in a plan.
        for reference in LAUNCHERS.valuerefs():
            if (launcher := reference()) and launcher.catalog is self.catalog:
                with launcher._lock:
                    launcher._launches.clear()
        try:
            yield log
        finally:
            with self._lock:
                self._logs = tuple(each for each in self._logs if each is not log)

    def find(
        self,
        op: str | None = None,
        *args: Any,
        arch: str | Device | None = None,
        where: Callable[[Artifact], bool] | None = None,
        **kwargs: Any,
    ) -> list[Artifact]:
        """The artifacts that can serve a call, best first. Without arguments, all for `op`, or all there are."""
        if args or kwargs:
            try:
                _, problem, device = self._inspect(op, args, kwargs, arch)
            except NoKernelError:  # no bundle knows the epilogue or the kernel
                return []
            found = [] if problem.is_empty else [choice.artifact for choice in self._selector.ranking(problem, device)]
        else:
            kind = op and _KINDS[_operation(op).__name__]
            found = [each for each in self.catalog.artifacts() if kind in (None, each.op)]
            if arch is not None:
                device = _named(arch)
                found = [each for each in found if not device.refusal(each)]
        return [each for each in found if where is None or where(each)]

    def explain(self, op: str, *args: Any, arch: str | Device | None = None, **kwargs: Any) -> str:
        """The choice for a call, and why the other artifacts lost or were rejected."""
        return self._selector.explain(*self._inspect(op, args, kwargs, arch)[1:])

    def plan(
        self,
        op: str,
        *args: Any,
        artifact: Artifact | str | None = None,
        arch: str | Device | None = None,
        **kwargs: Any,
    ) -> Plan:
        """Make the choice for a call now, or force `artifact`: a record, an id or a name. Tensors may be fake."""
        call, problem, device = self._inspect(op, args, kwargs, arch)
        if artifact is None or problem.is_empty:
            return Plan(self, call, problem, self._choose(problem, device))
        wanted = artifact if isinstance(artifact, str) else artifact.id
        for choice in self._selector.ranking(problem, device):
            if wanted in (choice.artifact.id, choice.artifact.name):
                return Plan(self, call, problem, choice)
        for each in self.catalog.artifacts():
            if wanted in (each.id, each.name):
                reasons = problem.refusals(each) if each.op == problem.op else [f"it is for {each.op}"]
                reason = device.refusal(each) or next(iter(reasons), "batch_invariant leaves it out")
                raise NoKernelError(f"{each.name} cannot serve this {problem}: {reason}")
        raise ArgumentError(f"no bundle has an artifact {wanted!r}")

    def plans(self, op: str, *args: Any, arch: str | Device | None = None, **kwargs: Any) -> list[Plan]:
        """A plan for every artifact and schedule that can serve a call, best first: for tuning and testing."""
        call, problem, device = self._inspect(op, args, kwargs, arch)
        choices = [] if problem.is_empty else self._selector.choices(problem, device)
        return [Plan(self, call, problem, choice) for choice in choices]

    def device(self) -> Device:
        """The current GPU, as selection sees it."""
        return late("torch.gpu").describe_gpu(None)

    def preload(self) -> int:
        """Check and load now every artifact that the current GPU can run. Returns how many."""
        usable = self.find(arch=self.device())
        for artifact in usable:
            late("runtime.ffi").entry(artifact, self.catalog)
        return len(usable)

    def _inspect(self, op: Any, args: Any, kwargs: Any, arch: str | Device | None) -> tuple[Call, Problem, Device]:
        try:
            call = _operation(op)(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(str(error)) from error
        problem = self._describe(call)
        if arch is not None:
            return call, problem, _named(arch)
        return call, problem, late("torch.gpu").describe_gpu(gpu_of(call.tensors, problem, real=False))


def _operation(op: Any) -> Any:
    if op not in _KINDS:
        raise ArgumentError(f"op must be one of {', '.join(_KINDS)}, not {op!r}")
    return getattr(Recorder(), op)


def _named(arch: str | Device) -> Device:
    return arch if isinstance(arch, Device) else Device.typical(arch)


def _package_folder(name: str) -> str:
    module = re.sub(r"[-_.]+", "_", name).lower()
    spec = importlib.util.find_spec(module) if module.isidentifier() else None
    if spec is None or not spec.submodule_search_locations:
        raise BundleError(f"no package {name!r} is installed; `cubinet pack` makes its wheel")
    return spec.submodule_search_locations[0]


def load(
    *paths: str | os.PathLike[str],
    package: str | None = None,
    on_miss: Literal["raise", "torch"] = "raise",
    batch_invariant: bool = False,
    digest: str | Sequence[str] | None = None,
) -> Kernels:
    """Open bundles: directories, then an installed `package`. Reads only their indexes, and leaves CUDA untouched.

    With `on_miss="torch"`, a call that no artifact serves runs in torch, is counted, and is logged once.
    With `batch_invariant`, a row's bits depend neither on M nor on where the row is.
    `digest` pins the SHA-256 of each `index.json`, in the same order.
    """
    folders = [*paths, *([] if package is None else [_package_folder(package)])]
    if not folders:
        raise BundleError("load() needs the directory of at least one bundle, or a package")
    if on_miss not in ("raise", "torch"):
        raise ArgumentError(f'on_miss must be "raise" or "torch", not {on_miss!r}')
    if on_miss == "torch" and batch_invariant:
        raise ArgumentError('on_miss="torch" cannot go with batch_invariant, because torch\'s results depend on M')
    digests = [None] * len(folders) if digest is None else [digest] if isinstance(digest, str) else list(digest)
    if len(digests) != len(folders):
        raise ArgumentError(f"digest needs one SHA-256 for each of the {len(folders)} bundles, and has {len(digests)}")
    catalog = Catalog([Bundle(Path(folder), pin) for folder, pin in zip(folders, digests, strict=True)])
    return Kernels(Selector(catalog, batch_invariant=batch_invariant), falls_back=on_miss == "torch")


def accelerate(model: Any, kernels: Kernels) -> Any:
    """Send the model's linear layers through `kernels` whenever autograd is off. Returns what was taken and left."""
    return late("torch.accelerate").accelerate(model, kernels)
