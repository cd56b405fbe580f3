"""The entry of a copy, and what its kernels do to an element on its way."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from cubinet.format.dtypes import ITEMSIZE
from cubinet.format.schema import Operand, Variant
from cubinet_aot.kernels.common import ptx
from cubinet_aot.kernels.common.entry import fake_tensor
from cubinet_aot.kernels.common.numeric import element, to_floats, to_words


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

    def load_unaligned(self, address: Int64, when: Boolean | None = None) -> list[Int32]:
        """A vector of the source, cut from the two aligned ones around it. Both must be inside its memory."""
        size = self.vector * self.source_size
        shift = Int32(address) & (size - 1)
        first, straddles = address & -size, shift != 0
        words = ptx.load(first, size, when=when)
        words += ptx.load(first, size, size, when=straddles if when is None else straddles & when)
        for skip in (2, 1):
            if self.source_size <= 4 * skip < size:
                words = [ptx.select(shift & 4 * skip != 0, *pair) for pair in zip(words[skip:], words, strict=False)]
        if self.source_size < 4:
            words = [ptx.compute("shf.r.wrap.b32", Int32, *pair, shift * 8) for pair in pairwise(words)]
        return words[: size // 4]

    def store_part(self, address: Int64, words: list[Int32], width: int, start: Int32, end: Int32) -> None:
        """Elements `start` to `end` of a vector of `width`."""
        size = self.target_size
        for i in range(width):
            ptx.store(address, element(words, i, size), size, i * size, when=(start <= i) & (end > i))

    def padded(self, words: list[Int32], present: Boolean, ends: Ends) -> list[Int32]:
        return [ptx.select(present, word, ends.pad[i % 2]) for i, word in enumerate(words)]
