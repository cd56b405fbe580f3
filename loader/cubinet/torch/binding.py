"""Binds a choice to a GPU, leaving to each launch only the checks that depend on addresses."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch._C import _increment_version
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cuda  # type: ignore[attr-defined]
from torch.autograd import forward_ad

from cubinet.errors import ArgumentError
from cubinet.format.bundle import Catalog
from cubinet.format.view import View
from cubinet.ops.methods import Call
from cubinet.ops.overlap import overlaps
from cubinet.runtime import ffi
from cubinet.runtime.launcher import Launch
from cubinet.selection.problem import GRAD_REFUSAL, Choice, Problem, Repack
from cubinet.torch.gpu import this_thread

# An empty tensor, or one whose storage was freed, has only its offset for an address.
_LOWEST_ADDRESS = 2**32
Copy = Callable[[torch.Tensor, torch.Tensor], None]


def _matcher(*tensors: torch.Tensor) -> Callable[..., bool]:
    """Compares type, dispatch keys, dtype, device, requires_grad, shape and strides, all in one call."""
    if len(set(map(id, tensors))) == len(tensors):
        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    # One guard never passes the same tensor twice.
    matchers = [*map(_matcher, tensors)]
    return lambda *others: all(matches(other) for matches, other in zip(matchers, others, strict=True))


def _allocator(result: View, gpu: int) -> Callable[[], torch.Tensor]:
    shape, strides, dtype = result.shape, View.dense_strides(result.shape), getattr(torch, result.dtype)

    def allocate() -> torch.Tensor:
        # What torch.compile's own code calls: half the cost of torch.empty, but only for the current GPU.
        if torch._C._cuda_getDevice() == gpu:
            return _empty_strided_cuda(shape, strides, dtype)
        return torch.empty(shape, dtype=dtype, device=gpu)

    return allocate


def _low_bits(addresses: Sequence[int]) -> list[int]:
    return [address & 15 | (address < _LOWEST_ADDRESS) << 4 for address in addresses]


def _check_apart(problem: Problem, written: int, other: int, distance: int) -> None:
    first, second = problem.views[written], problem.views[other]
    assert first is not None and second is not None
    may_be_out = written == 0 and other in problem.may_be_out and distance == 0 and first.dtype == second.dtype
    if may_be_out and second.broadcast(first.shape, problem.names[other]) == first.strides:
        return
    if overlaps(first, second, distance):
        raise ArgumentError(f"{problem.names[written]} overlaps {problem.names[other]}")


def _refuse_tangents(names: Sequence[str], tensors: Sequence[Any]) -> None:
    """A result without a tangent would count as having a derivative of zero."""
    for name, tensor in zip(names, tensors, strict=False):
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
            raise ArgumentError(f"{name} has a forward-mode tangent, which this call cannot carry; detach it")


def _repacked(tensor: torch.Tensor, how: Repack, copy: Copy) -> torch.Tensor:
    target = tensor.new_empty_strided(how.shape, how.strides)
    if how.source_strides is None:
        target.view(torch.uint8).zero_()
    else:
        copy(tensor.as_strided(how.shape, how.source_strides), target)
    return target


class Binding:
    """With no choice, nothing is launched."""

    def __init__(self, problem: Problem, choice: Choice | None, gpu: int, catalog: Catalog, copy: Copy) -> None:
        self.problem, self.gpu, self.copy = problem, gpu, copy
        self.run: Callable[..., None] = lambda *_: None
        self.positions: Sequence[int | None] = (0, 0)
        self.workspace, self.repacked = 0, choice.problem.repacked if choice else {}
        if choice:
            tensors, integers, self.positions, self.workspace = choice.problem.arguments(choice)
            fixed = [ffi.descriptor(view, gpu) for view in tensors] + ([ffi.integers(integers)] if integers else [])
            self.run = partial(ffi.entry(choice.artifact, catalog), *fixed)

    def launches(self, given: Sequence[Any]) -> Iterator[Launch]:
        """Functions that launch for tensors like `given`, and return None for others. The last takes `given`."""
        present = [i for i, tensor in enumerate(given) if tensor is not None]
        if self.problem.op == "gemm" and present[-2:] == [1, 2] and len(self.positions) > 2 and not self.repacked:
            yield self._plain_product(given, present)
        yield self._general(given, present)

    def _plain_product(self, given: Sequence[Any], present: list[int]) -> Launch:
        """The commonest call, spelled out for speed. It declines whatever needs a closer look."""
        result, left, right = self.problem.views[:3]
        assert result and left and right
        is_alike, allocate = _matcher(*[given[i] for i in present]), _allocator(result, self.gpu)
        tracked = any(given[i].requires_grad for i in present)
        below_a, below_b, above = (-left.span, -right.span, result.span) if present[0] == 0 else (0, 0, 0)
        run, gpu, thread, nulls = self.run, self.gpu, this_thread(), (0,) * (len(self.positions) - 3)

        def launch(tensors: Sequence[Any], scalars: Sequence[Any]) -> torch.Tensor | None:
            out, a, b = tensors[0], tensors[1], tensors[2]
            if not (is_alike(a, b) if out is None else is_alike(out, a, b)) or (tracked and torch.is_grad_enabled()):
                return None
            if forward_ad._current_level >= 0:
                return None
            if out is None:
                out = allocate()
            else:
                _increment_version((out,))
            at, a_at, b_at = out.data_ptr(), a.data_ptr(), b.data_ptr()
            if (at | a_at | b_at) & 15 or at < _LOWEST_ADDRESS or a_at < _LOWEST_ADDRESS or b_at < _LOWEST_ADDRESS:
                return None
            if below_a < a_at - at < above or below_b < b_at - at < above:
                return None
            if nulls or scalars:
                run(thread.current_stream(gpu), at, a_at, b_at, *nulls, *scalars)
            else:
                run(thread.current_stream(gpu), at, a_at, b_at)
            return out

        return launch

    def _general(self, given: Sequence[Any], present: list[int]) -> Launch:
        problem, gpu, run, thread = self.problem, self.gpu, self.run, this_thread()
        views: list[Any] = problem.views
        take = itemgetter(*present) if len(present) > 1 else itemgetter(slice(present[0], present[0] + 1))
        is_alike, allocate, address_of = _matcher(*take(given)), _allocator(views[0], gpu), torch.Tensor.data_ptr
        low_bits = _low_bits([*map(address_of, take(given))])
        is_aligned = not any(low_bits)
        tracked = next((problem.names[i] for i in present if given[i].requires_grad), None)

        # Addresses are those of the tensors that are present, then of a new `out`, a null, and the workspace.
        slots = {position: slot for slot, position in enumerate(present if present[0] == 0 else [*present, 0])}
        written = [i for i in problem.written if i in present]
        pairs = [(i, j) for i in written for j in present if j != i]
        neighbours = [(slots[i], slots[j], -views[j].span, views[i].span) for i, j in pairs]
        pick: Any = itemgetter(
            *[len(slots) if i is None else slots[i] for i in self.positions], *[-1] * bool(self.workspace)
        )
        pick = pick if len(self.positions) > 1 else itemgetter(slice(1))
        is_unusual = bool(self.workspace or self.repacked or problem.zeroed)

        def launch(tensors: Sequence[Any], scalars: Sequence[Any]) -> torch.Tensor | None:
            own = take(tensors)
            if not is_alike(*own):
                return None
            addresses = [*map(address_of, own)]
            if is_aligned:
                for address in addresses:
                    if address & 15 or address < _LOWEST_ADDRESS:
                        return None
            elif _low_bits(addresses) != low_bits:
                return None
            if tracked and torch.is_grad_enabled():
                raise ArgumentError(f"{tracked} {GRAD_REFUSAL}")
            if forward_ad._current_level >= 0:
                _refuse_tangents(problem.names, tensors)
            for first, second, low, high in neighbours:
                if low < addresses[second] - addresses[first] < high:
                    _check_apart(problem, present[first], present[second], addresses[second] - addresses[first])
            # So that autograd refuses a backward pass through what was overwritten.
            for position in written:
                _increment_version((tensors[position],))
            if (out := tensors[0]) is None:
                out = allocate()
                addresses.append(out.data_ptr())
            addresses.append(0)
            scratch = is_unusual and self._set_up([out, *tensors[1:]], addresses, slots)
            run(thread.current_stream(gpu), *pick(addresses), *scalars)
            # Torch's allocator hands this memory out again only to later work on the same stream.
            del scratch
            return out

        return launch

    def _set_up(self, tensors: Sequence[Any], addresses: list[int], slots: dict[int, int]) -> list[torch.Tensor]:
        """Repack inputs, and allocate the workspace. Returns what must live until the launch."""
        scratch = [_repacked(tensors[i], how, self.copy) for i, how in self.repacked.items()]
        for i, temporary in zip(self.repacked, scratch, strict=True):
            addresses[slots[i]] = temporary.data_ptr()
        if self.workspace:
            scratch.append(torch.empty(self.workspace, dtype=torch.uint8, device=self.gpu))
            addresses.append(scratch[-1].data_ptr())
        for i in self.problem.zeroed:
            tensors[i].zero_()
        return scratch


def in_torch(call: Call, problem: Problem, gpu: int, catalog: Catalog) -> Iterator[Launch]:
    """A launch with the same checks, in which torch does the work."""
    from cubinet.torch.reference import compute

    op, (check,) = call.op, Binding(problem, None, gpu, catalog, torch.Tensor.copy_).launches(call.tensors)  # type: ignore[arg-type]

    def launch(tensors: Sequence[Any], scalars: Sequence[Any]) -> torch.Tensor | None:
        if (out := check(tensors, scalars)) is not None:
            compute(op, problem, [out, *tensors[1:]], scalars)
        return out

    yield launch
