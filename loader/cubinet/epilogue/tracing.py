"""Turns a Python function into a graph by calling it on proxies."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from msgspec.structs import replace

from cubinet.epilogue.operations import OPERATIONS
from cubinet.errors import Error
from cubinet.format.schema import Graph, Node, Port


class EpilogueError(Error):
    """An epilogue does something that a kernel cannot."""


def _method(op: str, *, reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: apply(op, *(reversed(args) if reflected else args))


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise EpilogueError(message)

    return refuse


def _unsupported(what: str) -> Callable[..., NoReturn]:
    spellings = ", ".join(operation.spelling for operation in OPERATIONS.values())
    return _refusal(f"{what} is not supported in an epilogue; the operations are {spellings}")


class Value:
    """Stands for one element of a tensor while an epilogue is traced."""

    def __init__(self, op: str, args: tuple["Value", ...] = (), text: str = "", kind: str = "f") -> None:
        self._step, self._kind = (op, args, text), kind

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", reflected=True)
    __truediv__, __rtruediv__ = _method("truediv"), _method("truediv", reflected=True)
    __neg__, __abs__ = _method("neg"), _method("abs")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__ = _method("eq"), _method("ne")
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


def _value(arg: object, kind: str, user: str) -> Value:
    if isinstance(arg, int | float):
        arg = Value("literal", text=repr(float(arg)))
    if not isinstance(arg, Value):
        raise EpilogueError(f"{user} takes declared operands and Python numbers, not {type(arg).__name__}")
    if arg._kind != kind:
        names = {
            "f": "a number",
            "b": "a comparison",
            "choice": "a Choice, which only switch() takes",
            "optional": "an optional operand, which only if_given() takes",
        }
        raise EpilogueError(f"{user} needs {names[kind]}, and got {names[arg._kind]}")
    return arg


def apply(op: str, *args: object) -> Value:
    """Record one operation of the table."""
    spelling, (*kinds, result) = OPERATIONS[op].spelling, list(OPERATIONS[op].signature)
    if len(args) != len(kinds):
        raise EpilogueError(f"{spelling} takes {len(kinds)} arguments, not {len(args)}")
    return Value(op, tuple(_value(*pair, spelling) for pair in zip(args, kinds, strict=True)), kind=result)


def switch(choice: Value, **branches: Value | float) -> Value:
    """The branch that the caller picks by name. Only that branch is computed."""
    _, options, name = _value(choice, "choice", "switch()")._step
    names = [option._step[2] for option in options]
    if set(branches) != set(names):
        raise EpilogueError(f"switch() on {name} needs exactly the branches {', '.join(names)}")
    return Value("switch", tuple(_value(branches[option], "f", "switch()") for option in names), name)


def if_given(operand: Value, then: Callable[[Value], Value | float], otherwise: Value | float) -> Value:
    """`then(operand)` if the caller passed this optional operand, else `otherwise`."""
    name = _value(operand, "optional", "if_given()")._step[2]
    branches = (otherwise, then(Value("input", text=name)))
    return Value("switch", tuple(_value(branch, "f", "if_given()") for branch in branches), name)


def _proxy(port: Port) -> Value:
    if port.kind == "choice":
        return Value("input", tuple(Value("option", text=name) for name in port.options), port.name, "choice")
    return Value("input", text=port.name, kind="optional" if port.optional else "f")


@dataclass(frozen=True)
class Epilogue:
    """A function with its declarations. The builder traces it; serving code needs neither."""

    function: Callable[..., Any]
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    gated: bool

    def trace(self) -> Graph:
        accumulators = [Value(op) for op in (("gate", "up") if self.gated else ("accum",))]
        inputs = [replace(self.inputs[name], name=name) for name in self._operand_names(len(accumulators))]
        returned = self.function(*accumulators, **{port.name: _proxy(port) for port in inputs})
        result, extras = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
        if not isinstance(extras, dict) or set(extras) != set(self.outputs):
            wanted = ", ".join(f'"{name}": ...' for name in self.outputs)
            raise EpilogueError(f"must return `value, {{{wanted}}}`" if wanted else "must return one value")

        nodes: dict[Node, int] = {}
        seen: dict[int, tuple[int, Value]] = {}  # holds each value, so that its id is not reused

        def number(value: Value) -> int:
            if id(value) not in seen:
                op, args, text = value._step
                seen[id(value)] = (nodes.setdefault(Node(op, tuple(map(number, args)), text), len(nodes)), value)
            return seen[id(value)][0]

        result = number(_value(result, "f", "the result"))
        outputs = [
            replace(self.outputs[name], name=name, source=number(_value(extras[name], "f", name)))
            for name in sorted(extras)
        ]
        return Graph(self.function.__name__, (*inputs, *outputs), tuple(nodes), result, self.gated)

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
