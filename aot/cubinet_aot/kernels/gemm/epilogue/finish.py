"""From a warp's accumulators to finished fragments. Every GEMM family ends here."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import Graph, Node, Port, Variant, partial_counts, port_dtype
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.gemm.epilogue.fragment import Fragment, Matrix, Place, assign
from cubinet_aot.kernels.gemm.epilogue.graph import Evaluation, Primitives, branch
from cubinet_aot.kernels.gemm.epilogue.reduction import Fold, Partials, write_partials
from cubinet_aot.kernels.gemm.epilogue.vectors import Vectors

_IDENTITY = Graph("none", (), (Node("accum"),), 0)
_LINE = 128
Preloaded = dict[str, list[Int32]]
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
        self.vectors = Vectors(slabs, self.rows, self.slab_pitch, self.steps, self.columns)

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

    def _inputs(self, arguments: EpilogueArguments, *, full: bool) -> dict[str, Matrix]:
        pairs = zip(self.graph.tensors, arguments.tensors, strict=True)
        return {port.name: matrix for port, matrix in pairs if port.source is None and (port.kind == "full") == full}

    def preload(self, place: Place, arguments: EpilogueArguments) -> Preloaded:
        """Start fetching the warp's operands: full ones into L2, and the others into registers."""
        lane, width = cute.arch.lane_idx(), self.steps * self.columns
        for name, matrix in self._inputs(arguments, full=True).items():
            step = _LINE // ITEMSIZE[self.dtypes[name]]
            if self.q_is_contiguous:
                spots = [(lane & 15, (lane >> 4) * step + q) for q in range(0, width, 2 * step)]
            else:
                spots = [(Int32(0), lane + q) for q in range(0, width, 32)]
            for spot in (place.moved(p + slab * self.slab_pitch, q) for slab in range(self.slabs) for p, q in spots):
                wanted = (matrix.address != 0) & (spot.p < spot.p_end) & (spot.q < spot.q_end)
                ptx.asm("@$1 prefetch.global.L2 [$0];", matrix.at(spot.batch, spot.p, spot.q), wanted)
        vectors = self._inputs(arguments, full=False).items()
        return {name: self.vectors.load(matrix, self.dtypes[name], place) for name, matrix in vectors}

    def finish(
        self, accumulators: cute.Tensor, place: Place, arguments: EpilogueArguments, preloaded: Preloaded, emit: Emit
    ) -> None:
        """Call `emit(fragment, values, step)` with each finished fragment of `out`."""
        count, matrices = self.slabs * self.steps, self._inputs(arguments, full=False)
        size = cute.size(accumulators) // count
        steps = [
            [[accumulators[step * size + i] for i in range(size)]]
            + [self.vectors.of_step(matrices[name], words, step) for name, words in preloaded.items()]
            for step in range(count)
        ]

        def finish_step(registers: list[list[Any]], step: Any) -> None:
            words = dict(zip(preloaded, registers[1:], strict=True))
            self._finish_step(registers[0], words, step, place, arguments, emit)

        if self.graph is _IDENTITY or count == 1:
            for step, registers in enumerate(steps):
                finish_step(registers, step)
        else:
            _in_one_loop(steps, finish_step)

    def _finish_step(
        self, values: list[Any], words: Preloaded, step: Any, place: Place, arguments: EpilogueArguments, emit: Emit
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
            if name in words:
                return self.vectors.spread(matrices[name], self.dtypes[name], words[name], fragment, step)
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


def _in_one_loop(steps: list[list[list[Any]]], body: Callable[[list[list[Any]], Int32], None]) -> None:
    """One copy of the body's code serves every step's registers: less to compile, and less to fetch."""
    current = [cute.make_rmem_tensor(len(values), type(values[0])) for values in steps[0]]

    def move(registers: list[list[Any]]) -> None:
        ptx.asm("")  # keeps this a branch: as selects, every step would pay for all the others
        for target, values in zip(current, registers, strict=True):
            assign(target, values)

    def run(step: Int32) -> None:
        branch(step, [partial(move, registers) for registers in steps])
        body([[each[i] for i in range(cute.size(each))] for each in current], step)

    _repeat(len(steps), run)


@cute.jit
def _repeat(count: cutlass.Constexpr[int], body: cutlass.Constexpr[Callable[[Int32], None]]) -> None:
    for step in cutlass.range(count, unroll=1):
        body(step)
