"""Tracing an epilogue, and where its errors point."""

import pytest

from cubinet.epilogue import Column, Full, Output, Row, Scalar, Sum, epilogue, relu
from cubinet.format.schema import Node, Port
from tests.support import gemm_entry, variants_of, write

HEADER = "import math, sys, numpy, torch\nfrom cubinet.epilogue import *\n"


def ops(function):
    return [node.op for node in function.trace().nodes]


def test_the_graph():
    @epilogue(bias=Row("float16"), alpha=Scalar(), total=Sum(Column("float32")))
    def mine(accum, bias, alpha):
        return relu(2 - alpha * accum), {"total": bias}

    graph = mine.trace()
    assert (graph.name, graph.result, graph.gated) == ("mine", 5, False)
    assert graph.nodes == (
        Node("literal", text="2.0"),
        Node("input", text="alpha"),
        Node("accum"),
        Node("mul", (1, 2)),
        Node("sub", (0, 3)),
        Node("relu", (4,)),
        Node("input", text="bias"),
    )
    total = Port("total", "column", source=6, reduce="sum")
    assert graph.ports == (Port("alpha", "scalar"), Port("bias", "row", "float16"), total)


def test_equal_values_are_computed_once_and_unused_ones_never():
    @epilogue()
    def mine(accum):
        _ = -accum
        return relu(accum) * relu(accum)

    assert ops(mine) == ["accum", "relu", "mul"]


def test_reuse_does_not_multiply_the_work():
    @epilogue()
    def mine(accum):
        for _ in range(64):
            accum = accum + accum
        return accum

    assert ops(mine) == ["accum", *["add"] * 64]


def test_the_two_zeros_stay_apart():
    assert ops(epilogue()(lambda accum: accum * 0.0 + -0.0)).count("literal") == 2


def test_helpers_and_the_order_of_operands_leave_no_trace():
    def plus(x, y):
        return x + y

    first = epilogue(x=Full(), y=Row(), z=Output())(lambda accum, x, y: (accum + x + y, {"z": x}))
    second = epilogue(z=Output(), y=Row(), x=Full())(lambda acc, y, x: (plus(plus(acc, x), y), {"z": x}))
    assert first.trace() == second.trace()


def failure(project, source):
    path = write(project.folder / "mine.py", HEADER + source)
    result = project.write(gemm_entry(name="fused", epilogue="mine.py:f")).attempt()
    assert result.status == 2 and f"{project.manifest}: [[gemm]] 'fused': epilogue: " in result.err
    return result.err.replace(str(path), "mine.py")


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("accum ** 2", "** is not supported"),
        ("accum // 2", "// is not supported"),
        ("accum[0]", "indexing is not supported"),
        ("accum.sqrt()", ".sqrt is not supported"),
        ("accum if accum > 0 else accum / 8", "use where()"),
        ("max(accum, 0)", "maximum()"),
        ("where(0 < accum < 1, accum, 0)", "a Python `if`, `and`"),
        ("math.exp(accum)", "the math module"),
        ("torch.relu(accum)", "relu(x)"),
        ("torch.nn.functional.gelu(accum)", "gelu(x)"),
        ("numpy.exp(accum)", "exp"),
        ("numpy.maximum(accum, 0)", "maximum()"),
        ("numpy.sum(accum)", "is not supported"),
        ("numpy.mean(accum)", "is not supported"),
        ("accum + torch.ones(1)", "not Tensor"),
        ("accum * (accum > 0)", "needs a number, and got a comparison"),
        ("where(accum, 1, 0)", "needs a comparison, and got a number"),
        ("maximum(accum)", "maximum() missing 1 required positional argument: 'y'"),
        ("accum + bias", "only if_given() takes"),
        ("switch(how, keep=accum)", "exactly the branches keep, flip"),
        ("accum + scale", "'scale' is not defined"),
    ],
)
def test_an_error_in_the_body_names_its_line(project, expression, cause):
    declarations = '@epilogue(bias=Row(optional=True), how=Choice("keep", "flip"))'
    message = failure(project, f"{declarations}\ndef f(accum, bias, how):\n    y = {expression}\n    return y")
    assert "mine.py:5: " in message and cause in message


@pytest.mark.parametrize(
    ("source", "line", "cause"),
    [
        ("@epilogue()\ndef f(accum, bias): return accum + bias", 3, "operand bias is not declared"),
        ("@epilogue(bias=Row())\ndef f(accum): return accum", 3, "bias is declared as an input"),
        ("@epilogue(bias=Row)\ndef f(accum, bias): return accum", 3, "bias must be declared by a call"),
        ("@epilogue(bias=Row('int8'))\ndef f(accum, bias): return accum", 3, "not int8"),
        ("@epilogue(total=Sum(Full()))\ndef f(accum): return accum", 3, "a reduction goes to a Row()"),
        ("@epilogue(side=Output())\ndef f(accum): return accum", 3, 'must return `value, {"side": ...}`'),
        ("@epilogue(gated=True)\ndef f(accum): return accum", 3, "gate, up"),
        ("@epilogue()\ndef f(accum): relu(accum)", 3, "not NoneType"),
        ("@epilogue\ndef f(accum): return accum", 3, "epilogue()"),
        ("@epilogue()\ndef linear(accum): return accum\nf = linear", 3, "the name of a built-in"),
        ("def helper(x):\n    return x % 2\n@epilogue()\ndef f(accum): return helper(accum)", 4, "% is not supported"),
        ("\ndef f(accum:", 4, "never closed"),
        ("\nimport absent_module", 4, "absent_module"),
        ("\nsys.exit(0)", 4, "SystemExit"),
    ],
)
def test_an_error_around_the_body_names_its_line(project, source, line, cause):
    message = failure(project, source)
    assert f"mine.py:{line}: " in message and cause in message


def test_a_missing_function_lists_those_there_are(project):
    message = failure(project, "def f(accum): return accum\n@epilogue()\ndef g(accum): return accum")
    assert "no function 'f' marked with @epilogue(...); it has g" in message


def test_one_name_cannot_have_two_definitions(project):
    for name, sign in (("a", ""), ("b", "-")):
        write(project.folder / f"{name}.py", HEADER, "@epilogue()", f"def f(accum): return {sign}accum")
    result = project.write(gemm_entry(name="a", epilogue="a.py:f"), gemm_entry(name="b", epilogue="b.py:f")).attempt()
    assert result.status == 2 and "'b': the epilogue f has another definition" in result.err


@pytest.mark.parametrize("module", ["neighbour", "neighbours.inner"])
def test_each_file_imports_its_own_neighbours(tmp_path, module):
    for name in ("relu", "tanh"):
        write(tmp_path / name / f"{module.replace('.', '/')}.py", f"from cubinet.epilogue import {name} as helper")
        function = f"def with_{name}(accum): return helper(accum)"
        write(tmp_path / name / "e.py", HEADER, f"from {module} import helper", "@epilogue()", function)
    path = write(tmp_path / "m.toml", gemm_entry(epilogue=["relu/e.py:with_relu", "tanh/e.py:with_tanh"]))
    assert [variant.epilogue.nodes[-1].op for variant in variants_of(path)] == ["relu", "tanh"]
    assert not list(tmp_path.rglob("__pycache__"))
