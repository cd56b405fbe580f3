"""Checks the arguments of each GEMM call, and turns them into a `GemmProblem`."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

from cubinet.errors import ArgumentError, NoKernelError
from cubinet.format.dtypes import FLOAT8, FLOATS, INT8, dtype_name, product_dtype
from cubinet.format.schema import Graph, Port, port_dtype
from cubinet.format.view import View
from cubinet.ops.gemm.problem import LINEAR_EPILOGUES, Bound, GemmProblem, Mode
from cubinet.selection.problem import Repack, check_writable, tensor_names

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
GATES = ("silu", "gelu_tanh")
_VARYING_AXES = {"full": (True, True), "row": (False, True), "column": (True, False), "device_scalar": (False, False)}
Epilogues = Mapping[str, Graph]


@cache
def linear_epilogues(*needed: str) -> tuple[str, ...]:
    return tuple(name for name, operands in LINEAR_EPILOGUES.items() if operands.issuperset(needed))


@cache
def _built_in(name: str) -> Graph | None:
    """Traced only for a call that no bundle can serve, so that it is a miss like any other."""
    from cubinet.epilogue.built_in import BUILT_IN

    return BUILT_IN[name].trace() if name in BUILT_IN else None


def graph_named(name: str | None, epilogues: Epilogues) -> Graph | None:
    if name is None or name == "none":
        return None
    graph = epilogues.get(name) or (epilogues.get("linear") if name in LINEAR_EPILOGUES else None) or _built_in(name)
    if graph is None:
        raise NoKernelError(
            f"no bundle has the epilogue {name!r}; they have {', '.join(epilogues) or 'none'}. "
            f'Add it to a [[gemm]] entry: epilogue = "FILE.py:{name}"'
        )
    return graph


def result_dtype(a: View, b: View, out: View | None, out_dtype: Any, names: Sequence[str]) -> str:
    if a.dtype not in (*FLOATS, *INT8, *FLOAT8):
        raise ArgumentError(f"{names[1]} is {a.dtype}; a GEMM takes {', '.join((*FLOATS, *INT8, *FLOAT8))}")
    if a.dtype != b.dtype and not (a.dtype in FLOAT8 and b.dtype in FLOAT8):
        raise ArgumentError(f"{names[1]} is {a.dtype} and {names[2]} is {b.dtype}; they must be the same")
    dtype = dtype_name(out_dtype) if out_dtype is not None else out.dtype if out else product_dtype(a.dtype)
    if dtype not in (allowed := dict.fromkeys((product_dtype(a.dtype), *FLOATS))):
        raise ArgumentError(f"the result of a {a.dtype} GEMM can be {', '.join(allowed)}, not {dtype}")
    return dtype


def as_matrices(view: View, batches: int) -> View:
    strides = view.strides if len(view.shape) == 3 else (0, *view.strides)
    return View((batches, *view.shape[-2:]), strides, view.dtype, view.alignment)


def _merged(extents: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride of these axes taken as one, if there is one."""
    merged, reach = None, 0
    for extent, stride in zip(reversed(extents), reversed(strides), strict=True):
        if extent > 1:
            if merged is None:
                merged = stride
            elif stride != reach:
                return None
            reach = stride * extent
    return merged or 0


def _fold(rows: tuple[int, ...], strides: Sequence[tuple[int, ...]]) -> tuple[int, int, list[Any]] | None:
    """Leading axes as (batches, rows), with as few batches as can be, and each tensor's three strides."""
    if len(rows) == 1:
        return 1, rows[0], [(0, *each) for each in strides]
    for cut in range(max(1, len(rows))):
        folded = [(_merged(rows[:cut], each[:cut]), _merged(rows[cut:], each[cut:-1]), each[-1]) for each in strides]
        if not any(None in each for each in folded):
            return prod(rows[:cut]), prod(rows[cut:]), folded
    return None


def check_dtype(view: View, name: str, wanted: str) -> None:
    if view.dtype != wanted:
        raise ArgumentError(f"{name} is {view.dtype}, and must be {wanted}")


def _operand_strides(port: Port, view: View, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The (batch, M, N) strides of an epilogue's tensor, for a result of `shape`."""
    axes = _VARYING_AXES[port.kind]
    wanted = (*shape[:-2], *(extent if varies else 1 for extent, varies in zip(shape[-2:], axes, strict=True)))
    strides = view.broadcast(wanted, port.name)
    if port.source is not None:
        given = (1,) * (len(wanted) - len(view.shape)) + view.shape
        if given != wanted and not (port.reduce and given[-2:] == wanted[-2:]):
            raise ArgumentError(f"the output {port.name} has shape {view.shape}, and must have {wanted}")
        check_writable(view, port.name)
    return (0,) * (3 - len(strides)) + strides


def _bind(problem: GemmProblem, graph: Graph, operands: Mapping[str, Any], a: View, out: View) -> None:
    """`operands` maps a name to a tensor's position, to a choice, or to None for a Python number."""
    ports = {port.name: port for port in graph.ports}
    if unknown := [name for name in operands if name not in ports]:
        raise ArgumentError(
            f"the epilogue {graph.name} has no operand {unknown[0]!r}; it has {', '.join(ports) or 'none'}"
        )
    picked, written, may_be_out, zeroed = {}, [0], list[int](), []
    for name, port in ports.items():
        given = operands.get(name)
        if name not in operands:
            if not port.optional and port.kind != "choice":
                raise ArgumentError(f"the epilogue {graph.name} needs the operand {name}")
        elif port.kind == "scalar":
            if given is not None:
                raise ArgumentError(f"{name} must be a Python number")
        elif port.kind == "choice":
            if given not in port.options:
                raise ArgumentError(f"{name} must be one of {', '.join(port.options)}")
            picked[name] = given
        elif not isinstance(given, int) or (view := problem.views[given]) is None:
            raise ArgumentError(f"{name} must be a tensor")
        else:
            check_dtype(view, name, port_dtype(port, a.dtype, out.dtype))
            problem.bound[name] = Bound(given, _operand_strides(port, view, out.shape))
            (may_be_out if port.source is None else written).append(given)
            if port.reduce and 0 in out.shape and 0 not in view.shape:
                if port.reduce != "sum":
                    raise ArgumentError(f"{name} is the {port.reduce} of no elements")
                zeroed.append(given)
    problem.picked, problem.written, problem.may_be_out, problem.zeroed = picked, written, may_be_out, zeroed


def gemm(views: Sequence[Any], options: tuple[Any, ...], epilogues: Epilogues) -> GemmProblem:
    (out, a, b, *_), (out_dtype, accumulator, tf32, epilogue, *pairs) = views, options
    operands = dict(pairs)
    problem = GemmProblem(views, tensor_names("gemm", options))
    for name, view in (("a", a), ("b", b)):
        if view is None or len(view.shape) not in (2, 3):
            raise ArgumentError(f"{name} must be a tensor of 2 or 3 dimensions, not {view and view.shape}")
    batch = {view.shape[0] for view in (a, b) if len(view.shape) == 3}
    if a.shape[-1] != b.shape[-2] or len(batch - {1}) > 1:
        raise ArgumentError(f"a has shape {a.shape} and b has {b.shape}, which cannot be multiplied")
    accumulator = accumulator and dtype_name(accumulator)
    if accumulator not in (
        None,
        "int32" if a.dtype in INT8 else "float32",
        "float16" if a.dtype == "float16" else None,
    ):
        raise ArgumentError(f"{a.dtype} cannot be accumulated in {accumulator}")

    graph = problem.graph = graph_named(epilogue, epilogues)
    if unknown := operands.keys() - LINEAR_EPILOGUES.get(epilogue or "none", operands.keys()):
        raise ArgumentError(f"the epilogue {epilogue or 'none'} has no operand {min(unknown)!r}")
    batches, m, n = min(batch - {1}, default=1), a.shape[-2], b.shape[-1]
    if graph and graph.gated:
        n = _half(n, "b's columns")
    dtype = result_dtype(a, b, out, out_dtype, problem.names)
    out = problem.set_out(out, (batches, m, n) if batch else (m, n), dtype)
    if graph:
        _bind(problem, graph, operands, a, out)
    names = linear_epilogues(*sorted(operands)) if not graph or epilogue in LINEAR_EPILOGUES else (graph.name,)
    a, b, out = (as_matrices(view, batches) for view in (a, b, out))
    if batches > 1 and b.strides[0] == 0 and not (graph and graph.reductions):
        a, b, out = _stack_batches(problem, a, b, out)
    problem.define(a, b, out, Mode(names, accumulator, "tf32" if tf32 and a.dtype == "float32" else "full"))
    return problem


def _stack_batches(problem: GemmProblem, a: View, b: View, out: View) -> tuple[View, View, View]:
    """Batches that share B fill tiles better as one tall product."""
    folded = _fold(a.shape[:2], [a.strides, out.strides, *(bound.strides for bound in problem.bound.values())])
    assert folded is not None
    batches, m, (a_strides, out_strides, *others) = folded
    if batches > 1 or m == 1 or (a.shape[1] == 1 and 1 not in (a_strides[2], out_strides[2])):
        return a, b, out
    stacked = {name: Bound(problem.bound[name].position, new) for name, new in zip(problem.bound, others, strict=True)}
    for port in problem.graph.tensors if problem.graph else ():
        # A row or a scalar is the same all down M, so one that differs by batch cannot be stacked.
        if port.name in stacked and stacked[port.name].strides[1] and not _VARYING_AXES[port.kind][0]:
            return a, b, out
    problem.bound = stacked
    return (
        View((1, m, a.shape[2]), a_strides, a.dtype, a.alignment),
        b._replace(shape=(1, *b.shape[1:])),
        View((1, m, out.shape[2]), out_strides, out.dtype, out.alignment),
    )


def _half(count: int, what: str) -> int:
    if count % 2:
        raise ArgumentError(f"{what} are a gate half and an up half, so {count} of them cannot be")
    return count // 2


def _layer(views: Sequence[Any], out_dtype: Any, epilogues: tuple[str, ...], *, gated: bool) -> GemmProblem:
    """`x @ weight.T` over any leading axes. `views` are out, x, weight, bias and residual."""
    out, x, weight, bias, residual = views
    problem = GemmProblem(views, tensor_names("linear"))
    if x is None or weight is None or len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ArgumentError(f"x must be (..., K) and weight (N, K), not {x and x.shape} and {weight and weight.shape}")
    rows, (n, k) = x.shape[:-1], weight.shape
    width = _half(n, "weight's rows") if gated else n
    out = problem.set_out(out, (*rows, width), result_dtype(x, weight, out, out_dtype, problem.names))
    strides = {0: out.strides, 1: x.strides}
    if bias is not None:
        check_dtype(bias, "bias", x.dtype if x.dtype in FLOATS else out.dtype)
        problem.bound["bias"] = Bound(3, (0, 0, *bias.broadcast((n,), "bias")))
    if residual is not None:
        check_dtype(residual, "residual", out.dtype)
        strides[4], problem.may_be_out = residual.broadcast(out.shape, "residual"), (4,)

    if (folded := _fold(rows, list(strides.values()))) is None:
        # The leading axes do not make two runs, so the inputs are made dense first.
        shapes = {1: x.shape, 4: out.shape}
        problem.repacked = {i: Repack(shapes[i], own, View.dense_strides(shapes[i])) for i, own in strides.items() if i}
        x, dense = (x._replace(alignment=16), [View.dense(shapes[i], x.dtype).strides for i in problem.repacked])
        if (folded := _fold(rows, [out.strides, *dense])) is None:
            raise ArgumentError(
                f"out's leading axes must make at most two evenly strided runs; its strides are {out.strides}"
            )
    batches, m, (out_strides, x_strides, *others) = folded
    if others:
        problem.bound["residual"] = Bound(4, others[0])
    a = View((batches, m, k), x_strides, x.dtype, x.alignment)
    b = View((batches, k, n), (0, weight.strides[1], weight.strides[0]), weight.dtype, weight.alignment)
    problem.define(a, b, View((batches, m, width), out_strides, out.dtype, out.alignment), Mode(epilogues))
    return problem


def linear(views: Sequence[Any], options: tuple[Any, ...], _: Epilogues) -> GemmProblem:
    activation, out_dtype = options
    if activation is not None and activation not in ACTIVATIONS:
        raise ArgumentError(f"activation must be None or one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    given = (("activation", activation), ("bias", views[3]), ("residual", views[4]))
    problem = _layer(views, out_dtype, linear_epilogues(*[name for name, value in given if value]), gated=False)
    problem.picked = {"activation": activation or "none"}
    return problem


def gated_linear(views: Sequence[Any], options: tuple[Any, ...], _: Epilogues) -> GemmProblem:
    if options[0] not in GATES:
        raise ArgumentError(f"activation must be one of {', '.join(GATES)}, not {options[0]!r}")
    problem = _layer([*views, None, None], None, ("gated",), gated=True)
    problem.picked = {"activation": options[0]}
    return problem
