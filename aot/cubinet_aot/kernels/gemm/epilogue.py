"""From a warp's accumulators to finished fragments. Every GEMM family ends here."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cubinet.dtypes import ITEMSIZE
from cubinet.schema import Graph, Node, Port, Variant, partial_counts, port_dtype
from cubinet_aot.kernels import ptx
from cubinet_aot.kernels.gemm.fragment import Fragment, Matrix, Place, assign
from cubinet_aot.kernels.gemm.graph import Evaluation, Primitives, branch
from cubinet_aot.kernels.gemm.reduction import Fold, Partials, write_partials

_IDENTITY = Graph("none", (), (Node("accum"),), 0)
_LINE = 128
Emit = Callable[[Fragment, list[Any], Any], None]


class EpilogueArguments(NamedTuple):
    """Run-time values of the ports, in the order of the graph's `tensors`, `reductions` and so on."""

    tensors: tuple[Matrix, ...]
    partials: tuple[Partials, ...]
    scalars: tuple[Float32, ...]
    choices: tuple[Int32, ...]


class Epilogue:
    """Finishes a warp's `slabs` of 16 × `columns` accumulators, one fragment at a time."""

    def __init__(self, variant: Variant, slabs: int, columns: int, slab_pitch: int) -> None:
        self.design, self.graph = variant.design, variant.epilogue or _IDENTITY
        self.dtypes = {
            port.name: port_dtype(port, variant.operands["a"].dtype, variant.operands["out"].dtype)
            for port in self.graph.tensors
        }
        stored = [self.dtypes[port.name] for port in self.graph.tensors if port.source is not None]
        self.primitives = Primitives("float32" in (variant.operands["out"].dtype, *stored))
        swap, gated = self.design.swap, self.graph.gated
        self.q_is_contiguous = (variant.operands["out"].layout == "column") == swap
        self.is_integer = variant.epilogue is None and variant.accumulator == "int32"
        self.rows, self.columns = self.design.fragment[::-1] if swap else self.design.fragment
        # The gate and up halves of the weight come in alternating blocks of eight along N.
        self.p_shift, self.q_shift = int(gated and swap), int(gated and not swap)
        self.slabs, self.slab_pitch = slabs, slab_pitch >> self.p_shift
        self.steps = (columns >> self.q_shift) // self.columns

    def fake_arguments(self) -> tuple[list[Int64], list[Any]]:
        """The entry's integers that are fixed by a plan, and its arguments that change with each call."""
        graph = self.graph
        addresses = [Int64(0)] * (len(graph.tensors) + bool(graph.reductions))
        return [Int64(0)] * (3 * len(graph.tensors) + len(graph.choices)), addresses + [Float32(0)] * len(graph.scalars)

    def arguments(
        self, fixed: Sequence[Int64], changing: Sequence[Any], out_shape: Sequence[Int32]
    ) -> EpilogueArguments:
        """On the host: decode what `fake_arguments` describes."""
        graph, count = self.graph, len(self.graph.tensors)
        tensors = [self._matrix(port, changing[i], fixed[3 * i : 3 * i + 3]) for i, port in enumerate(graph.tensors)]
        batches, m, n = map(Int64, out_shape)
        partials, used = [], Int64(0)
        for port in graph.reductions:
            kept, parts = partial_counts(port, self.design, m, n)
            partials.append(Partials(changing[count] + used, batches, parts))
            used += batches * kept * parts * 4
        scalars = changing[count + bool(partials) :]
        return EpilogueArguments(tuple(tensors), tuple(partials), tuple(scalars), tuple(map(Int32, fixed[3 * count :])))

    def fold_reductions(self, arguments: EpilogueArguments, out_shape: Sequence[Int32], stream: Any) -> None:
        """On the host, after the main kernel."""
        for port, partials in zip(self.graph.reductions, arguments.partials, strict=True):
            matrix = arguments.tensors[self.graph.tensors.index(port)]
            kept, _ = partial_counts(port, self.design, *map(Int64, out_shape[1:]))
            stride = next((s for s in (matrix.p_stride, matrix.q_stride) if s is not None), Int64(0))
            fold = Fold(str(port.reduce), self.dtypes[port.name])
            fold(partials, Int64(kept), matrix.address, matrix.batch_stride, stride, stream)

    def _matrix(self, port: Port, address: Int64, strides: Sequence[Int64]) -> Matrix:
        batch, m, n = (stride * ITEMSIZE[self.dtypes[port.name]] for stride in strides)
        axes = [m if port.kind in ("full", "column") else None, n if port.kind in ("full", "row") else None]
        return Matrix(address, batch, *(axes[::-1] if self.design.swap else axes))

    def place(self, batch: Int32, p: Int32, q: Int32, p_end: Int32, q_end: Int32) -> Place:
        """The place in `out` of the accumulators that start at (p, q) of the product."""
        return Place(batch, p >> self.p_shift, q >> self.q_shift, p_end, q_end)

    def prefetch(self, place: Place, arguments: EpilogueArguments) -> None:
        """Start fetching the warp's operands, so that the main loop hides their latency."""
        lane, width = cute.arch.lane_idx(), self.steps * self.columns
        for port, matrix in zip(self.graph.tensors, arguments.tensors, strict=True):
            if port.source is not None:
                continue
            step = _LINE // ITEMSIZE[self.dtypes[port.name]]
            if matrix.q_stride is None:
                spots = [(lane & 15, Int32(0))]
            elif matrix.p_stride is None:
                spots = [(Int32(0), lane * 8 % width)]
            elif self.q_is_contiguous:
                spots = [(lane & 15, (lane >> 4) * step + q) for q in range(0, width, 2 * step)]
            else:
                spots = [(Int32(0), lane + q) for q in range(0, width, 32)]
            level = "L2" if port.kind == "full" else "L1"
            for slab in range(1 if matrix.p_stride is None else self.slabs):
                for p, q in spots:
                    spot = place.moved(p + slab * self.slab_pitch, q)
                    wanted = (matrix.address != 0) & (spot.p < spot.p_end) & (spot.q < spot.q_end)
                    ptx.asm(f"@$1 prefetch.global.{level} [$0];", matrix.at(spot.batch, spot.p, spot.q), wanted)

    @cute.jit
    def finish(
        self, accumulators: cute.Tensor, place: Place, arguments: EpilogueArguments, emit: cutlass.Constexpr[Emit]
    ) -> None:
        """Call `emit(fragment, values, step)` with each finished fragment of `out`."""
        steps = self.slabs * self.steps
        size = cute.size(accumulators) // steps
        if cutlass.const_expr(self.graph is _IDENTITY or steps == 1):
            for step in cutlass.range_constexpr(steps):
                self._finish_step(_slice(accumulators, step, size), step, place, arguments, emit)
        else:
            # One copy of the graph's code serves every step: less to compile and to fetch.
            current = cute.make_rmem_tensor(size, accumulators.element_type)
            cases = [partial(_move, current, accumulators, step) for step in range(steps)]
            for step in cutlass.range(steps, unroll=1):
                branch(step, cases)
                self._finish_step(_slice(current, 0, size), step, place, arguments, emit)

    def _finish_step(
        self, values: list[Any], step: Any, place: Place, arguments: EpilogueArguments, emit: Emit
    ) -> None:
        graph = self.graph
        place = place.moved(step // self.steps * self.slab_pitch, step % self.steps * self.columns)
        fragment = Fragment(place, self.rows, self.columns, q_is_contiguous=self.q_is_contiguous)
        count = len(fragment.offsets)
        matrices = {port.name: matrix for port, matrix in zip(graph.tensors, arguments.tensors, strict=True)}
        numbers = {
            port.name: value
            for port, value in zip(graph.scalars + graph.choices, arguments.scalars + arguments.choices, strict=True)
        }

        def read(name: str) -> list[Float32]:
            return [numbers[name]] * count if name in numbers else fragment.load(matrices[name], self.dtypes[name])

        def selector(name: str) -> Int32:
            return numbers[name] if name in numbers else Int32(matrices[name].address != 0)

        values = values if self.is_integer else [Float32(value) for value in values]
        half = 2 if self.design.swap else 4
        leaves = {
            "accum": values,
            "gate": [value for i, value in enumerate(values) if not i & half],
            "up": [value for i, value in enumerate(values) if i & half],
        }
        known = {i: leaves[node.op] for i, node in enumerate(graph.nodes) if node.op in leaves}
        nodes = Evaluation(graph, self.primitives, known, count, read, selector)
        # Every input is read before anything is stored, because one of them may be `out` itself.
        result = nodes[graph.result]
        outputs = {port: nodes[port.source] for port in graph.tensors if port.source is not None}
        for port, output in outputs.items():
            matrix = matrices[port.name]
            if port.reduce:
                partials = arguments.partials[graph.reductions.index(port)]
                keep_p, keep_q = matrix.p_stride is not None, matrix.q_stride is not None
                write_partials(partials, port.reduce, fragment, output, keep_p=keep_p, keep_q=keep_q)
            else:
                fragment.store(matrix, self.dtypes[port.name], output)
        emit(fragment, result, step)


def _slice(registers: cute.Tensor, step: int, size: int) -> list[Any]:
    return [registers[step * size + i] for i in range(size)]


def _move(target: cute.Tensor, accumulators: cute.Tensor, step: int) -> None:
    ptx.asm("")  # keeps this a branch: as selects, every step would pay for all the others
    assign(target, _slice(accumulators, step, cute.size(target)))
