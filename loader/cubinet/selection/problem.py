"""What selection and launching need from a problem of any kind."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from cubinet.errors import ArgumentError
from cubinet.format.schema import Artifact, Tuned
from cubinet.format.view import View
from cubinet.ops.overlap import overlaps_itself
from cubinet.selection.device import Device

GRAD_REFUSAL = (
    "requires grad, and autograd cannot record this call; use torch.inference_mode() or torch.no_grad(), or detach it"
)
_TENSORS = {
    "gemm": ("out", "a", "b"),
    "linear": ("out", "x", "weight", "bias", "residual"),
    "gated_linear": ("out", "x", "weight"),
    "scaled_gemm": ("out", "a", "b", "scale_a", "scale_b", "bias"),
    "grouped_gemm": ("out", "a", "b", "scale_a", "scale_b", "offsets"),
    "copy": ("out", "src"),
}


def tensor_names(op: str, options: Sequence[Any] = ()) -> tuple[str, ...]:
    """Of a call's tensors, in order. The options of `gemm` end in its operands, each tensor with its position."""
    return (*_TENSORS[op], *[name for name, given in options[4:] if isinstance(given, int)])


class Choice(NamedTuple):
    """An artifact with its run-time schedule, and the time that they should take, in µs."""

    cost: float
    artifact: Artifact
    schedule: Any
    problem: "Problem"  # the one asked for, or its alternative
    tuned: bool = False


class Arguments(NamedTuple):
    """What an artifact's entry is called with."""

    tensors: Sequence[View]
    integers: Sequence[int]
    addresses: Sequence[int | None]  # positions among the call's tensors; None passes a null pointer
    workspace: int = 0  # bytes; its address follows the others


class Repack(NamedTuple):
    """An input that is first copied, from a view of its memory with these strides. No source means zeros."""

    shape: tuple[int, ...]
    source_strides: tuple[int, ...] | None
    strides: tuple[int, ...]


class Ranker(Protocol):
    """A cost model over some artifacts on one device."""

    def choices(self, problem: Any) -> list[Choice]:
        """Every sensible way to run the problem."""

    def best(self, problem: Any) -> Choice | None:
        """The cheapest of `choices`, found sooner."""

    def tuned(self, problem: Any, tables: Mapping[str, list[Tuned]]) -> Choice | None:
        """What was measured to be fastest, if anything."""


class Problem(ABC):
    """`views` are the call's tensors, `out` first, with None for one that is absent."""

    op: str
    group: str
    traits: Hashable  # all that `refusals` depends on
    views: list[View | None]
    names: Sequence[str]
    written: Sequence[int] = (0,)
    may_be_out: Sequence[int] = ()  # inputs that may be exactly `out`
    repacked: dict[int, Repack] = {}  # noqa: RUF012  (replaced, never changed)
    zeroed: Sequence[int] = ()  # tensors that are all zeros when nothing is launched
    is_empty: bool

    @abstractmethod
    def refusals(self, artifact: Artifact) -> list[str]:
        """Every constraint of the artifact that the problem breaks."""

    @abstractmethod
    def ranker(self, artifacts: Sequence[Artifact], device: Device, *, batch_invariant: bool) -> "Ranker":
        """For artifacts that accept it. It is kept, and serves every problem with the same traits."""

    @abstractmethod
    def arguments(self, choice: Choice) -> Arguments: ...

    @abstractmethod
    def manifest_entry(self) -> dict[str, Any]:
        """The keys of a manifest entry that serves it."""

    @abstractmethod
    def obstacle(self, arch: str) -> str | None:
        """Why no family can be built to serve it, if so."""

    def alternative(self) -> "tuple[Problem, float] | None":
        """Another form of it that may run faster, and the bytes that repacking inputs for that moves."""
        return None

    def set_out(self, out: View | None, shape: tuple[int, ...], dtype: str) -> View:
        """Check the caller's `out`, or describe the one to allocate."""
        if out is None:
            out = self.views[0] = View.dense(shape, dtype)
        elif out.shape != shape:
            raise ArgumentError(f"out has shape {out.shape}, and the result has {shape}")
        elif out.dtype != dtype:
            raise ArgumentError(f"out is {out.dtype}, and out_dtype is {dtype}")
        else:
            check_writable(out, "out")
        return out


def check_writable(view: View, name: str) -> None:
    if overlaps_itself(view):
        raise ArgumentError(f"{name} overlaps itself: its shape is {view.shape} and its strides are {view.strides}")


def adds_alike(first: Artifact, second: Artifact) -> bool:
    """Whether they give the same bits, whatever their tiles, as long as K is not split."""
    return (first.family, first.precision) == (second.family, second.precision)
