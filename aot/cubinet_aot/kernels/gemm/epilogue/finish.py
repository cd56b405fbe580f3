"""From a warp's accumulators to finished fragments. The Hopper and warp-level GEMMs both end here."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Numeric, cute

from cubinet.format.schema import Variant
from cubinet_aot.families.units import LINE, elements_in
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.gemm.epilogue.fragment import Fragment, Matrix, Place, assign, values_of
from cubinet_aot.kernels.gemm.epilogue.graph import Evaluation, Primitives, branch
from cubinet_aot.kernels.gemm.epilogue.ports import IDENTITY, PortArguments, Ports
from cubinet_aot.kernels.gemm.epilogue.reduction import write_partials
from cubinet_aot.kernels.gemm.epilogue.vectors import Vectors

Preloaded = dict[str, list[Int32]]  # the words of each row, column and device scalar, by port
Emit = Callable[[Fragment, list[Numeric], Int32 | int], None]  # takes a fragment of `out`, its values and its step


class _Step(NamedTuple):
    """The registers that one fragment is made from."""

    sums: list[Numeric]
    vectors: Preloaded


class Epilogue:
    """Finishes a warp's `slabs` of 16 × `columns` accumulators, `slab_pitch` rows apart, one fragment at a time."""

    def __init__(self, variant: Variant, slabs: int, columns: int, slab_pitch: int) -> None:
        ports, out = Ports(variant), variant.operands["out"]
        self.swap, self.graph, self.dtypes = variant.design.swap, ports.graph, ports.dtypes
        stored = [self.dtypes[port.name] for port in self.graph.tensors if port.source is not None]
        self.primitives = Primitives(keeps_float32="float32" in (out.dtype, *stored))
        self.q_is_contiguous = (out.layout == "column") == self.swap
        self.is_integer = variant.epilogue is None and variant.accumulator == "int32"
        along_m, along_n = variant.design.fragment
        self.rows, self.columns = (along_n, along_m) if self.swap else (along_m, along_n)
        # A gate halves N. Its gate and up values come in alternating blocks of eight, so a thread has both of a pair.
        self.p_shift = int(self.graph.gated and self.swap)
        self.q_shift = int(self.graph.gated and not self.swap)
        self.slabs, self.slab_pitch = slabs, slab_pitch >> self.p_shift
        self.steps_per_slab = (columns >> self.q_shift) // self.columns
        self.vectors = Vectors(slabs, self.rows, self.slab_pitch, self.steps_per_slab, self.columns)

    def place(self, batch: Int32, p: Int32, q: Int32, p_end: Int32, q_end: Int32) -> Place:
        """The place in `out` of the accumulators that start at (p, q) of the product."""
        return Place(batch, p >> self.p_shift, q >> self.q_shift, p_end, q_end)

    def _inputs(self, arguments: PortArguments, *, full: bool) -> dict[str, Matrix]:
        pairs = zip(self.graph.tensors, arguments.tensors, strict=True)
        return {port.name: matrix for port, matrix in pairs if port.source is None and (port.kind == "full") == full}

    def preload(self, place: Place, arguments: PortArguments) -> Preloaded:
        """Start fetching the warp's operands: full ones into L2, and the others into registers."""
        lane = cute.arch.lane_idx()
        for name, matrix in self._inputs(arguments, full=True).items():
            self._prefetch(matrix, self.dtypes[name], place, lane)
        vectors = self._inputs(arguments, full=False)
        return {name: self.vectors.load(matrix, self.dtypes[name], place) for name, matrix in vectors.items()}

    def _prefetch(self, matrix: Matrix, dtype: str, place: Place, lane: Int32) -> None:
        """One lane for each cache line, supposing that the matrix is laid out as `out` is."""
        width, line = self.steps_per_slab * self.columns, elements_in(dtype, LINE)
        if self.q_is_contiguous:
            offsets = [(lane & 15, (lane >> 4) * line + q) for q in range(0, width, 2 * line)]
        else:
            offsets = [(Int32(0), lane + q) for q in range(0, width, 32)]
        for slab in range(self.slabs):
            for p, q in offsets:
                spot = place.moved(p + slab * self.slab_pitch, q)
                wanted = (matrix.address != 0) & (spot.p < spot.p_end) & (spot.q < spot.q_end)
                ptx.prefetch(matrix.at(spot.batch, spot.p, spot.q), "L2", when=wanted)

    def finish(
        self, accumulators: cute.Tensor, place: Place, arguments: PortArguments, preloaded: Preloaded, emit: Emit
    ) -> None:
        """Call `emit` with each finished fragment of `out`."""
        count, matrices = self.slabs * self.steps_per_slab, self._inputs(arguments, full=False)
        size = cute.size(accumulators) // count
        steps = []
        for step in range(count):
            sums = [accumulators[step * size + i] for i in range(size)]
            vectors = {name: self.vectors.of_step(matrices[name], words, step) for name, words in preloaded.items()}
            steps.append(_Step(sums, vectors))

        finish_step = partial(self._finish_step, place, arguments, emit)
        if self.graph is IDENTITY or count == 1:
            for step, registers in enumerate(steps):
                finish_step(registers, step)
        else:
            _in_one_loop(steps, finish_step)

    def _finish_step(
        self, place: Place, arguments: PortArguments, emit: Emit, registers: _Step, step: Int32 | int
    ) -> None:
        graph = self.graph
        place = place.moved(step // self.steps_per_slab * self.slab_pitch, step % self.steps_per_slab * self.columns)
        fragment = Fragment(place, self.rows, self.columns, q_is_contiguous=self.q_is_contiguous)
        count = len(fragment.offsets)
        matrices = {port.name: matrix for port, matrix in zip(graph.tensors, arguments.tensors, strict=True)}
        scalars = {port.name: value for port, value in zip(graph.scalars, arguments.scalars, strict=True)}
        choices = {port.name: value for port, value in zip(graph.choices, arguments.choices, strict=True)}

        def read(name: str) -> list[Float32]:
            if name in scalars:
                return [scalars[name]] * count
            if name in registers.vectors:
                return self.vectors.spread(matrices[name], self.dtypes[name], registers.vectors[name], fragment, step)
            return fragment.load(matrices[name], self.dtypes[name])

        def selector(name: str) -> Int32:
            """The option that a choice names, or whether an optional tensor was given."""
            return choices[name] if name in choices else Int32(matrices[name].address != 0)

        nodes = Evaluation(graph, self.primitives, self._leaves(registers.sums), count, read, selector)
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

    def _leaves(self, sums: list[Numeric]) -> dict[int, list[Numeric]]:
        """The values of the nodes that stand for the product, by node."""
        values = sums if self.is_integer else [Float32(value) for value in sums]
        # This bit of a value's index moves it by eight along N, from a block of the gate to one of up.
        up_bit = 2 if self.swap else 4
        by_op = {
            "accum": values,
            "gate": [value for i, value in enumerate(values) if not i & up_bit],
            "up": [value for i, value in enumerate(values) if i & up_bit],
        }
        return {i: by_op[node.op] for i, node in enumerate(self.graph.nodes) if node.op in by_op}


def _in_one_loop(steps: Sequence[_Step], body: Callable[[_Step, Int32], None]) -> None:
    """One copy of the body's code serves every step's registers: less to compile, and less to fetch.

    Registers cannot be indexed at run time, so each turn starts by moving its own into one set.
    """

    def room_for(values: list[Numeric]) -> cute.Tensor:
        return cute.make_rmem_tensor(len(values), type(values[0]))

    sums = room_for(steps[0].sums)
    vectors = {name: room_for(words) for name, words in steps[0].vectors.items()}

    def move(registers: _Step) -> None:
        ptx.asm("")  # keeps this a branch: as selects, every step would pay for all the others
        assign(sums, registers.sums)
        for name, words in registers.vectors.items():
            assign(vectors[name], words)

    def run(step: Int32) -> None:
        branch(step, [partial(move, registers) for registers in steps])
        body(_Step(values_of(sums), {name: values_of(words) for name, words in vectors.items()}), step)

    _repeat(len(steps), run)


@cute.jit
def _repeat(count: cutlass.Constexpr[int], body: cutlass.Constexpr[Callable[[Int32], None]]) -> None:
    for step in cutlass.range(count, unroll=1):
        body(step)
