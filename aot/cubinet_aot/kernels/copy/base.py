"""The entry of a copy, and what its kernels do to an element on its way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from cubinet.dtypes import ITEMSIZE
from cubinet.schema import Operand, Variant
from cubinet_aot.kernels import ptx
from cubinet_aot.kernels.entry import fake_tensor
from cubinet_aot.kernels.numeric import to_floats, to_words


class Ends(NamedTuple):
    """`pad` is the value's bits, repeated to fill two words."""

    source: Int64
    target: Int64
    pad: tuple[Int32, Int32]


class Copy:
    """A family supplies `kernel`, how many `integers` it takes after the pad, and `arguments` to decode them."""

    kernel: Any
    integers: int
    shared_memory = 0

    def __init__(self, variant: Variant) -> None:
        self.variant, self.threads = variant, 32 * variant.design.warps
        self.source_dtype, self.target_dtype = variant.operands["src"].dtype, variant.operands["out"].dtype
        self.source_size, self.target_size = ITEMSIZE[self.source_dtype], ITEMSIZE[self.target_dtype]
        self.vector = 16 // max(self.source_size, self.target_size)

    def fake_arguments(self) -> list[Any]:
        device = fake_tensor(Operand("uint8", "any", 1), [cute.sym_int() for _ in range(3)])
        return [device, (Int64(0),) * (1 + self.integers), make_fake_stream(), Int64(0), Int64(0)]

    @cute.jit
    def __call__(self, device: cute.Tensor, integers: Sequence[Int64], stream: Any, out: Int64, src: Int64) -> None:
        """See "The entry" in docs/bundle.md."""
        pad = integers[0]
        blocks, arguments = self.arguments(list(integers[1:]))
        self.kernel(Ends(src, out, (Int32(pad), Int32(pad >> 32))), *arguments).launch(
            grid=[Int32(blocks), 1, 1],
            block=[self.threads, 1, 1],
            smem=self.shared_memory,
            use_pdl=ptx.overlaps_launches(self.variant.arch),
            stream=stream,
        )

    def arguments(self, integers: list[Int64]) -> tuple[Int64, tuple[Any, ...]]:
        """On the host: the number of blocks, and the kernel's arguments after its `Ends`."""
        raise NotImplementedError

    def converted(self, words: list[Int32], count: int) -> list[Int32]:
        """`count` packed elements of the source, in the destination's dtype."""
        if self.source_dtype == self.target_dtype:
            return words
        values = [value for word in words for value in to_floats(word, self.source_dtype)]
        return to_words(values[:count], self.target_dtype)

    def padded(self, words: list[Int32], present: Boolean, ends: Ends) -> list[Int32]:
        return [ptx.select(present, word, ends.pad[i % 2]) for i, word in enumerate(words)]
