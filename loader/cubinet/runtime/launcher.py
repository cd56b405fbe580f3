"""Runs calls. All that does not depend on an address is done once, and kept as a launch."""

from __future__ import annotations

import importlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NoReturn

from cubinet.errors import ArgumentError
from cubinet.ops.methods import DESCRIBERS, Call, Operations
from cubinet.ops.run.problem import CustomProblem
from cubinet.selection.device import Device
from cubinet.selection.problem import Choice, Problem, tensor_names
from cubinet.selection.selector import Selector
from cubinet.torch.tensors import gpu_of, views_of

MAX_LAUNCHES = 8192
_MOST_ALIKE = 8  # launches under one key
LAUNCHERS: weakref.WeakValueDictionary[str, Launcher] = weakref.WeakValueDictionary()
_handles = itertools.count()
Launch = Callable[[Sequence[Any], Sequence[Any]], Any]  # returns `out`, or None for tensors unlike its own


@cache
def late(module: str) -> Any:
    """Imports a module that needs torch or `tvm_ffi`, which touches CUDA and so would break a later fork."""
    return importlib.import_module(f"cubinet.{module}")


def _traced(
    self: Launcher, op: str, tensors: Sequence[Any], options: tuple[Any, ...], scalars: Sequence[Any] = ()
) -> Any:
    from cubinet.torch import operators as torch_ops

    return torch_ops.traced(self.handle, op, tensors, options, scalars)


class Launcher(Operations):
    """`handle` names it in a compiled graph."""

    def __init__(self, selector: Selector) -> None:
        self._selector, self.catalog, self.handle = selector, selector.catalog, f"kernels{next(_handles)}"
        self._launches: dict[tuple[Any, ...], tuple[tuple[Launch, list[int]], ...]] = {}
        self._lock = threading.Lock()
        LAUNCHERS[self.handle] = self

    def __deepcopy__(self, _: object) -> Launcher:
        """A copy of a model shares the kernels."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("open kernels cannot be pickled: save a model's state_dict, and load() in each process")

    def launch(self, op: str, tensors: Sequence[Any], options: tuple[Any, ...], scalars: Sequence[Any] = ()) -> Any:
        # The key is only cheap, not exact: each launch checks its tensors.
        try:
            if op == "copy" or op == "run":
                key = (op, options, tensors[-1].numel(), *map(type, tensors))
            else:
                key = (op, options, tensors[1].numel(), tensors[2].numel(), *map(type, tensors))
            launches = self._launches.get(key, ())
        except (AttributeError, IndexError, TypeError) as error:
            self._describe(Call(op, tensors, options))  # names the argument at fault
            raise ArgumentError(f"{op}() cannot use its arguments: {error}") from error
        for launch, tally in launches:
            if (out := launch(tensors, scalars)) is not None:
                tally[0] += 1
                return out
        call = Call(op, tensors, options)
        problem = self._describe(call)
        candidates, tally = self._bind(call, problem, gpu_of(tensors, problem, real=True))
        for launch in candidates:
            if (out := launch(tensors, scalars)) is not None:
                break
        tally[0] += 1
        with self._lock:
            self._launches.pop(key, None)
            if len(self._launches) >= MAX_LAUNCHES:
                del self._launches[next(iter(self._launches))]
            self._launches[key] = ((launch, tally), *launches[: _MOST_ALIKE - 1])
        return out

    # Dynamo traces this function in its place, so eager calls need not ask whether they are being traced.
    launch._torchdynamo_inline = _traced  # type: ignore[attr-defined]

    def _describe(self, call: Call) -> Problem:
        if call.op == "run":
            signature = self.catalog.signature(call.options[0])
            names = [each.name for each in signature.tensors] + ["an argument"] * len(call.tensors)
            return CustomProblem(views_of(call.tensors, names[: len(call.tensors)]), call.options, signature)
        views = views_of(call.tensors, tensor_names(call.op, call.options))
        return DESCRIBERS[call.op](views, call.options, self.catalog.epilogues)

    def _bind(self, call: Call, problem: Problem, gpu: int | None) -> tuple[Iterator[Launch], list[int]]:
        """Launches to try in turn, and the count to add to for each call."""
        raise NotImplementedError

    def _choose(self, problem: Problem, device: Device) -> Choice | None:
        return None if problem.is_empty else self._selector.choose(problem, device)
