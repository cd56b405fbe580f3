"""Runs calls. All that does not depend on an address is done once, and kept."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

from cubinet.errors import ArgumentError
from cubinet.format.bundle import Catalog
from cubinet.format.view import View
from cubinet.ops.methods import Operations, Passed
from cubinet.ops.spec import Call, Given, Number, Spec
from cubinet.runtime.counts import Tally
from cubinet.selection.problem import Problem

if TYPE_CHECKING:
    from cubinet.runtime.adapter import Adapter, Bound, Tensor

MAX_CACHED = 8192  # keys
_MOST_ALIKE = 16  # bound calls under one key


class Cached(NamedTuple):
    run: Bound
    tally: Tally


class Launcher(Operations):
    """What a loader and a plan share. `name` is how a traced graph finds it again, in this process or another."""

    def __init__(self, name: str, catalog: Catalog, adapter: Callable[[], Adapter]) -> None:
        self.name, self.catalog, self._adapter = name, catalog, adapter
        self._cache: dict[Hashable, tuple[Cached, ...]] = {}
        self._lock = threading.Lock()

    def __deepcopy__(self, _: object) -> Self:
        """A copy of a model shares the kernels."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("open kernels cannot be pickled: save a model's state_dict, and load() in each process")

    def _launch(
        self,
        spec: Spec[Any],
        tensors: Sequence[Tensor],
        options: Given,
        scalars: Sequence[Number] = (),
        may_be_traced: bool = True,
    ) -> Tensor:
        # The key is only cheap, not exact. Each bound call checks its tensors, and declines under a tracer.
        first, second = spec.keyed_by
        try:
            key = (spec, options, tensors[first].numel(), tensors[second].numel())
            candidates = self._cache.get(key, ())
        except (AttributeError, IndexError, TypeError):
            key, candidates = None, ()  # a wrong argument, or a tracer's symbols
        for run, tally in candidates:
            if (out := run(tensors, scalars)) is not None:
                tally.calls += 1
                return out
        passed = Passed(spec, tensors, options, scalars)
        if may_be_traced and self._adapter().is_tracing():
            return self._adapter().record(self.name, passed)
        return self._launch_first(key, passed)

    def _launch_first(self, key: Hashable, passed: Passed) -> Tensor:
        call, problem = self._describe(passed)
        gpu = self._adapter().gpu_to_launch_on(call.tensors)
        if key is None:
            raise ArgumentError(f"{passed.spec.name}() cannot use the options {passed.options}")
        cached = self._bind(call, problem, gpu)
        out = cached.run(passed.tensors, passed.scalars)
        assert out is not None, "a call was declined by what was just bound for it"
        cached.tally.calls += 1
        with self._lock:
            others = self._cache.pop(key, ())
            if len(self._cache) >= MAX_CACHED:
                del self._cache[next(iter(self._cache))]
            self._cache[key] = (cached, *others[: _MOST_ALIKE - 1])
        return out

    def _describe(self, passed: Passed) -> tuple[Call[Any, Tensor], Problem]:
        call = passed.named(self.catalog)
        views = {
            name: tensor if isinstance(tensor, View) else self._adapter().view_of(tensor, name)
            for name, tensor in call.tensors.items()
        }
        return call, call.spec.problem(views, call.options)

    def _bind(self, call: Call[Any, Tensor], problem: Problem, gpu: int) -> Cached:
        raise NotImplementedError

    def _forget_calls(self) -> None:
        with self._lock:
            self._cache.clear()
