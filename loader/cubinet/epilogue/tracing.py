"""Turns a Python function into a graph by calling it on proxies."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, TypeAlias

from msgspec.structs import replace

from cubinet.epilogue.operations import OPERATIONS, Kind
from cubinet.errors import Error
from cubinet.format.schema import Graph, Node, Port

Function: TypeAlias = Callable[..., object]  # a user's; what it takes and returns is checked as it is traced


class EpilogueError(Error):
    """An epilogue does something that a kernel cannot."""


class _Step(NamedTuple):
    """A `Node` whose arguments are not yet numbered."""

    op: str
    args: tuple["Value", ...] = ()
    text: str = ""


def _method(op: str, *, reflected: bool = False) -> Callable[..., "Value"]:
    def method(*args: object) -> "Value":
        return apply(op, *(reversed(args) if reflected else args))

    return method


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise EpilogueError(message)

    return refuse


def _unsupported(what: str) -> Callable[..., NoReturn]:
    spellings = ", ".join(operation.spelling for operation in OPERATIONS.values())
    return _refusal(f"{what} is not supported in an epilogue; the operations are {spellings}")


class Value:
    """Stands for one element of a tensor while an epilogue is traced.

    It takes `+`, `-`, `*`, `/`, `abs` and comparisons, and a comparison takes `&`, `|` and `~`. Whatever would need
    its number, such as a Python `if`, raises `EpilogueError`.
    """

    # Every attribute is private, so that `__getattr__` can refuse any name that an epilogue tries.
    def __init__(self, step: _Step, kind: Kind = Kind.NUMBER, options: tuple[str, ...] = ()) -> None:
        self._step = step
        self._kind = kind
        self._options = options  # of a choice

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", reflected=True)
    __truediv__, __rtruediv__ = _method("truediv"), _method("truediv", reflected=True)
    __neg__, __abs__ = _method("neg"), _method("abs")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__ = _method("eq"), _method("ne")  # type: ignore[assignment]
    __and__, __or__, __invert__ = _method("and"), _method("or"), _method("invert")
    __bool__ = _refusal(
        "a Python `if`, `and`, `or`, `max` or `min` cannot depend on a value; use where(), maximum() or minimum()"
    )
    __pow__ = __rpow__ = _unsupported("**")
    __floordiv__ = __rfloordiv__ = _unsupported("//")
    __mod__ = __rmod__ = _unsupported("%")
    __float__ = __int__ = __index__ = _unsupported("conversion to a Python number, as the math module does,")
    __getitem__ = _unsupported("indexing")
    __torch_function__ = classmethod(_unsupported("a torch function"))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _unsupported(f".{name}")()


def _checked(arg: object, kind: Kind, taker: str) -> Value:
    """`arg` as a value of that kind. `taker` names what it was given to."""
    if isinstance(arg, int | float):
        # As text, -0.0 stays apart from 0.0, and NaN equals itself.
        arg = Value(_Step("literal", text=repr(float(arg))))
    if not isinstance(arg, Value):
        raise EpilogueError(f"{taker} takes declared operands and Python numbers, not {type(arg).__name__}")
    if arg._kind is not kind:
        raise EpilogueError(f"{taker} needs {kind.value}, and got {arg._kind.value}")
    return arg


def apply(op: str, *args: object) -> Value:
    """Record one operation of the table."""
    operation = OPERATIONS[op]
    kinds = operation.signature.arguments
    values = tuple(_checked(arg, kind, operation.spelling) for arg, kind in zip(args, kinds, strict=True))
    return Value(_Step(op, values), operation.signature.result)


def switch(choice: Value, **branches: Value | float) -> Value:
    """Branch on a `Choice`. The kernel computes only the branch that the call picks.

    Args:
        choice: An operand that was declared as a `Choice`.
        **branches: A value or a Python number for each of its names.

    Returns:
        The branch of the name that the call gives, or of the first if it gives none.

    Raises:
        EpilogueError: `choice` is not a `Choice`, the keywords are not its names, or a branch is not a number.
    """
    choice = _checked(choice, Kind.CHOICE, "switch()")
    port = choice._step.text
    if set(branches) != set(choice._options):
        raise EpilogueError(f"switch() on {port} needs exactly the branches {', '.join(choice._options)}")
    in_order = tuple(_checked(branches[option], Kind.NUMBER, "switch()") for option in choice._options)
    return Value(_Step("switch", in_order, port))


def if_given(operand: Value, then: Callable[[Value], Value | float], otherwise: Value | float) -> Value:
    """Read an optional operand. The kernel computes only the branch that applies.

    Args:
        operand: A tensor that was declared with `optional=True`.
        then: A function of the operand's value.
        otherwise: A value or a Python number.

    Returns:
        `then(operand)` if the call passes the operand, and `otherwise` if not.

    Raises:
        EpilogueError: `operand` is not optional, or a branch is not a number.
    """
    port = _checked(operand, Kind.OPTIONAL, "if_given()")._step.text
    present = Value(_Step("input", text=port))
    # The kernel's index into the branches is 0 for an absent operand, and 1 for a given one.
    in_order = tuple(_checked(branch, Kind.NUMBER, "if_given()") for branch in (otherwise, then(present)))
    return Value(_Step("switch", in_order, port))


def _proxy(port: Port) -> Value:
    step = _Step("input", text=port.name)
    if port.kind == "choice":
        return Value(step, Kind.CHOICE, port.options)
    return Value(step, Kind.OPTIONAL if port.optional else Kind.NUMBER)


class _Numbering:
    """Lists the nodes that some values need, each after its arguments, and equal ones once."""

    def __init__(self) -> None:
        self.nodes: dict[Node, int] = {}
        # By identity, since `==` on values is traced. Without it, each reuse of a value would be walked again.
        self._indices: dict[int, int] = {}
        self._alive: list[Value] = []  # so that no identity is reused

    def index(self, value: Value) -> int:
        if id(value) not in self._indices:
            step = value._step
            node = Node(step.op, tuple(map(self.index, step.args)), step.text)
            self._indices[id(value)] = self.nodes.setdefault(node, len(self.nodes))
            self._alive.append(value)
        return self._indices[id(value)]


@dataclass(frozen=True)
class Epilogue:
    """A function with its declarations, as `@epilogue` makes it. The builder traces it; serving code needs neither."""

    function: Function
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    gated: bool

    def trace(self) -> Graph:
        """Call the function on proxies.

        Returns:
            The graph that a bundle stores. Its ports are sorted, so the order of declarations changes no artifact.

        Raises:
            EpilogueError: The function does not match its declarations, or does what a kernel cannot.
        """
        accumulators = [Value(_Step(op)) for op in (("gate", "up") if self.gated else ("accum",))]
        inputs = [replace(self.inputs[name], name=name) for name in self._operand_names(len(accumulators))]
        returned = self.function(*accumulators, **{port.name: _proxy(port) for port in inputs})
        result, extras = self._split(returned)

        numbering = _Numbering()
        result_index = numbering.index(_checked(result, Kind.NUMBER, "the result"))
        outputs = []
        for name in sorted(extras):
            source = numbering.index(_checked(extras[name], Kind.NUMBER, name))
            outputs.append(replace(self.outputs[name], name=name, source=source))
        return Graph(self.function.__name__, (*inputs, *outputs), tuple(numbering.nodes), result_index, self.gated)

    def _split(self, returned: object) -> tuple[object, dict[str, object]]:
        """Into the result and the extra outputs."""
        result, extras = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
        if not isinstance(extras, dict) or set(extras) != set(self.outputs):
            wanted = ", ".join(f'"{name}": ...' for name in self.outputs)
            raise EpilogueError(f"must return `value, {{{wanted}}}`" if wanted else "must return one value")
        return result, extras

    def _operand_names(self, accumulators: int) -> list[str]:
        parameters = list(inspect.signature(self.function).parameters)
        if len(parameters) < accumulators:
            raise EpilogueError(f"the first parameters must be {'gate, up' if self.gated else 'accum'}")
        names = parameters[accumulators:]
        for name in names:
            if name not in self.inputs:
                raise EpilogueError(f"operand {name} is not declared; add {name}=... to @epilogue")
        for name in self.inputs:
            if name not in names:
                raise EpilogueError(f"{name} is declared as an input, but is not a parameter after the accumulator")
        return sorted(names)
