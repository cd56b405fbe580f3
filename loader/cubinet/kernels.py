"""The objects that serving code holds: an open set of bundles, and a plan."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from cubinet.bundle import Bundle, Catalog
from cubinet.device import Device
from cubinet.dtypes import copied_as, dtype_name
from cubinet.errors import ArgumentError, BundleError, NoKernelError
from cubinet.operations import DESCRIBERS, Call, Operations, Recorder
from cubinet.problems.base import Choice, Problem, tensor_names
from cubinet.schema import Artifact, group_name
from cubinet.selection import Selector
from cubinet.tensors import gpu_of, views_of

MAX_LAUNCHES = 8192
_MOST_ALIKE = 8  # launches under one key
Launch = Callable[[Sequence[Any], Sequence[Any]], Any]


class _Launcher(Operations):
    """Runs calls. All that does not depend on an address is done once, and kept as a launch."""

    def __init__(self, selector: Selector) -> None:
        self._selector, self._owner = selector, self
        self._launches: dict[tuple[Any, ...], tuple[Launch, ...]] = {}
        self._lock = threading.Lock()

    def _call(self, op: str, tensors: Sequence[Any], options: tuple[Any, ...], scalars: Sequence[Any] = ()) -> Any:
        # The key is only cheap, not exact: a launch returns None for tensors unlike those it was made for.
        try:
            key = (op, options, tensors[1].numel(), op == "copy" or tensors[2].numel(), *map(type, tensors))
            launches = self._launches.get(key, ())
        except (AttributeError, TypeError) as error:
            self._describe(Call(op, tensors, options))  # names the argument at fault
            raise ArgumentError(f"{op}() cannot use its arguments: {error}") from error
        for launch in launches:
            if (out := launch(tensors, scalars)) is not None:
                return out
        for launch in self._bind(Call(op, tensors, options)):
            if (out := launch(tensors, scalars)) is not None:
                break
        with self._lock:
            self._launches.pop(key, None)
            if len(self._launches) >= MAX_LAUNCHES:
                del self._launches[next(iter(self._launches))]
            self._launches[key] = (launch, *launches[: _MOST_ALIKE - 1])
        return out

    def _describe(self, call: Call) -> Problem:
        views = views_of(call.tensors, tensor_names(call.op, call.options))
        return DESCRIBERS[call.op](views, call.options, self._selector.catalog.epilogues)

    def _bind(self, call: Call) -> Iterator[Launch]:
        problem = self._describe(call)
        gpu = gpu_of(call.tensors, problem, real=True)
        choice = self._choose(call, problem, _late("gpu").describe_gpu(gpu))
        return (
            _late("launch").Binding(problem, choice, gpu, self._selector.catalog, self._repack).launches(call.tensors)
        )

    def _choose(self, call: Call, problem: Problem, device: Device) -> Choice | None:
        return None if problem.is_empty else self._selector.choose(problem, device)

    def _repack(self, source: Any, target: Any) -> None:
        """By the bundle's own copy if it has one, which is several times faster than torch's."""
        dtypes = copied_as(*[dtype_name(source.dtype)] * 2)
        with suppress(NoKernelError):
            if self._selector.catalog.group(group_name("copy", *dtypes)):
                self._owner.copy(source, out=target)
                return
        target.copy_(source)


@cache
def _late(module: str) -> Any:
    """Imports a module that needs torch or `tvm_ffi`, which touches CUDA and so would break a later fork."""
    return importlib.import_module(f"cubinet.{module}")


class Plan(_Launcher):
    """A call with its choice already made. Call it as the operation itself."""

    def __init__(self, owner: Kernels, call: Call, problem: Problem, device: Device, choice: Choice | None) -> None:
        super().__init__(owner._selector)
        self._owner = owner
        self.artifact = choice.artifact if choice else None
        self.schedule = choice.schedule if choice else None
        self._planned, self._device, self._choice = _geometry(call, problem), device, choice
        self.estimate, self.repacks = (choice.cost, bool(choice.problem.repacked)) if choice else (0.0, False)
        self._is_alternative = choice is not None and choice.problem is not problem
        self._run = getattr(self, call.op)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def _choose(self, call: Call, problem: Problem, device: Device) -> Choice | None:
        found = _geometry(call, problem)
        for name in {**self._planned, **found}:
            if self._planned.get(name) != found.get(name):
                raise ArgumentError(
                    f"the plan was made for {name} {self._planned.get(name)}, and got {found.get(name)}"
                )
        if (choice := self._choice) is None:
            return None
        if refusal := device.refusal(choice.artifact):
            raise NoKernelError(f"the plan's artifact {choice.artifact.name} cannot run: {refusal}")
        if self._is_alternative and (alternative := problem.alternative()):
            problem = alternative[0]
        if refusals := problem.refusals(choice.artifact):
            raise ArgumentError(f"the plan's artifact {choice.artifact.name} cannot take these tensors: {refusals[0]}")
        return choice._replace(problem=problem)


def _geometry(call: Call, problem: Problem) -> dict[str, Any]:
    """What must stay the same between making a plan and running it."""
    views = {name: view for name, view in zip(problem.names, problem.views, strict=False) if view}
    return {"options": call.options} | {name: str(view) for name, view in views.items()}


class Kernels(_Launcher):
    """The operations, served from open bundles. Safe to share between threads."""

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
            _, problem, device = self._inspect(op, args, kwargs, arch)
            found = [] if problem.is_empty else [choice.artifact for choice in self._selector.ranking(problem, device)]
        else:
            kind = op and ("copy" if _operation(op).__name__ == "copy" else "gemm")
            found = [each for each in self._selector.catalog.artifacts() if kind in (None, each.op)]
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
            return Plan(self, call, problem, device, self._choose(call, problem, device))
        wanted = artifact if isinstance(artifact, str) else artifact.id
        for choice in self._selector.ranking(problem, device):
            if wanted in (choice.artifact.id, choice.artifact.name):
                return Plan(self, call, problem, device, choice)
        for each in self._selector.catalog.artifacts():
            if wanted in (each.id, each.name):
                reason = (
                    f"it is for {each.op}"
                    if each.op != problem.op
                    else device.refusal(each) or problem.refusals(each)[0]
                )
                raise NoKernelError(f"{each.name} cannot serve this {problem}: {reason}")
        raise ArgumentError(f"no bundle has an artifact {wanted!r}")

    def plans(self, op: str, *args: Any, arch: str | Device | None = None, **kwargs: Any) -> list[Plan]:
        """A plan for every artifact and schedule that can serve a call, best first: for tuning and testing."""
        call, problem, device = self._inspect(op, args, kwargs, arch)
        choices = [] if problem.is_empty else self._selector.choices(problem, device)
        return [Plan(self, call, problem, device, choice) for choice in choices]

    def device(self) -> Device:
        """The current GPU, as selection sees it."""
        return _late("gpu").describe_gpu(None)

    def preload(self) -> int:
        """Check and load now every artifact that the current GPU can run. Returns how many."""
        usable = self.find(arch=self.device())
        for artifact in usable:
            _late("ffi").entry(artifact, self._selector.catalog)
        return len(usable)

    def _inspect(self, op: Any, args: Any, kwargs: Any, arch: str | Device | None) -> tuple[Call, Problem, Device]:
        try:
            call = _operation(op)(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(str(error)) from error
        problem = self._describe(call)
        if arch is not None:
            return call, problem, _named(arch)
        return call, problem, _late("gpu").describe_gpu(gpu_of(call.tensors, problem, real=False))


def _operation(op: Any) -> Any:
    if op not in DESCRIBERS:
        raise ArgumentError(f"op must be one of {', '.join(DESCRIBERS)}, not {op!r}")
    return getattr(Recorder(), op)


def _named(arch: str | Device) -> Device:
    return arch if isinstance(arch, Device) else Device.typical(arch)


def load(
    *paths: str | os.PathLike[str], batch_invariant: bool = False, digest: str | Sequence[str] | None = None
) -> Kernels:
    """Open one or more bundles. Reads only their indexes, and leaves CUDA untouched.

    With `batch_invariant`, a row's bits depend neither on M nor on where the row is.
    `digest` pins the SHA-256 of each `index.json`, in the order of `paths`.
    """
    if not paths:
        raise BundleError("load() needs the directory of at least one bundle")
    digests = [None] * len(paths) if digest is None else [digest] if isinstance(digest, str) else list(digest)
    if len(digests) != len(paths):
        raise ArgumentError(f"digest needs one SHA-256 for each of the {len(paths)} bundles, and has {len(digests)}")
    catalog = Catalog([Bundle(Path(path), pin) for path, pin in zip(paths, digests, strict=True)])
    return Kernels(Selector(catalog, batch_invariant=batch_invariant))
