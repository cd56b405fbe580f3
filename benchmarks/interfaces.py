"""Every operation through every interface, on a small and a large input that nothing was tuned for.

Times are wall-clock and eager, so they hold the host's work as well as the GPU's.
"""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.epilogues import bias_gelu, gate
from benchmarks.host import call_times
from benchmarks.report import Report
from cubinet.ops.methods import Recorder
from cubinet.torch import operators as torch_ops
from cubinet_aot.cli import output
from cubinet_aot.verify.samples import random

SIZES = {"small": (5, 640, 896), "large": (1800, 5120, 2560)}
IN_A_GRAPH = 16  # calls, so that the graph's own guards count for little


def calls(m: int, n: int, k: int) -> Iterator[tuple]:
    """An operation, its arguments and keywords, and a function of the same arguments in torch."""
    x, weight, bias = random((m, k), "bfloat16"), random((n, k), "bfloat16"), random((n,), "bfloat16")
    yield "gemm", (x, weight.T), {}, torch.mm
    yield "linear", (x, weight, bias), {"activation": "gelu"}, bias_gelu
    yield "gated_linear", (x, weight), {}, gate
    fp8 = random((m, k), "float8_e4m3fn"), random((n, k), "float8_e4m3fn").T
    scales = random((m, 1), "float32"), random((1, n), "float32")
    yield "scaled_gemm", (*fp8, *scales), {}, partial(torch._scaled_mm, out_dtype=torch.bfloat16)
    offsets = torch.tensor([m // 5, m // 2, m - 1, m], dtype=torch.int32, device="cuda")
    yield "grouped_gemm", (x, random((4, n, k), "bfloat16").mT, offsets), {}, torch._grouped_mm
    yield "copy", (random((m, n), "bfloat16").T,), {}, torch.Tensor.contiguous
    terms = [random((m, n), "float32") for _ in range(3)]
    yield "run", ("add", *terms), {}, lambda _, x, y, out: torch.add(x, y, out=out)


def as_operator(kernels, op: str, args: tuple, kwargs: dict):
    """The call as a compiled graph makes it."""
    _, tensors, options = getattr(Recorder(), op)(*args, **kwargs)
    call, written = torch_ops.spell(kernels.handle, op, options)
    if tensors[0] is None:
        return partial(torch.ops.cubinet.call.default, kernels.handle, call, [*tensors], [])
    inputs = [None if i in written else tensor for i, tensor in enumerate(tensors)]
    return partial(torch.ops.cubinet.call_into.default, kernels.handle, call, [tensors[i] for i in written], inputs, [])


def as_graph(function, args: tuple):
    # Each call has tensors of its own, or the compiler would merge them.
    copies = [[each.clone() if isinstance(each, torch.Tensor) else each for each in args] for _ in range(IN_A_GRAPH)]
    compiled = torch.compile(lambda: [function(*each) for each in copies], fullgraph=True, dynamic=False)
    compiled()
    return compiled


def measure(report: Report, size: str, op: str, args: tuple, kwargs: dict, peer) -> None:
    kernels, burst = report.kernels, 64 if size == "small" else 16
    method = partial(getattr(kernels, op), **kwargs)
    contenders = {
        "torch": partial(peer, *args),
        "method": partial(method, *args),
        "plan": partial(kernels.plan(op, *args, **kwargs), *args, **kwargs),
        "operator": as_operator(kernels, op, args, kwargs),
    }
    times = call_times(contenders, burst, waits=True)
    if report.compiles:
        graphs = {"compiled": as_graph(method, args)}
        graphs |= {"torch compiled": as_graph(peer, args)} if op == "gemm" else {}
        graph_times = call_times(graphs, burst // IN_A_GRAPH, waits=True)
        times |= {name: round(time / IN_A_GRAPH, 2) for name, time in graph_times.items()}
    report.rows.append({"op": op, "size": size, "times": times})


if __name__ == "__main__":
    torch._dynamo.config.recompile_limit = 100
    report = Report("interfaces", __doc__)
    for size, extents in SIZES.items():
        for call in calls(*extents):
            measure(report, size, *call)
    names = [*report.rows[0]["times"]]
    rows = [(row["op"], row["size"], *(row["times"].get(name, "") for name in names)) for row in report.rows]
    print(output.table([("µs", "", *names), *rows]))
    report.write()
