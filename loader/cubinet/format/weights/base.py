"""What a weight format has to say. Packing, `unpack`, manifests and every kernel derive from it.

A format's arithmetic is on *words* of 32 bits, each a pair of 16-bit floats. It is written once against `Pairs`, and
runs both in a kernel's registers and on torch's tensors.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from cubinet.format.dtypes import FLOATS

if TYPE_CHECKING:
    from torch import Tensor

Word: TypeAlias = Any  # a kernel's Int32, or a tensor of int32; both have &, |, *, << and >>
PAIRS_PER_STEP = 4  # that a thread gives one tensor-core instruction


def both(half: int) -> int:
    """The word with these 16 bits in each half, as a signed integer."""
    word = half * 0x10001
    return word - (word >> 31 << 32)


class Pairs(ABC):
    """Arithmetic on pairs of the activations' dtype."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.mantissa, self.bias = (7, 127) if dtype == "bfloat16" else (10, 15)

    @abstractmethod
    def fma(self, x: Word, y: Word | int, addend: Word | int) -> Word:
        """`x * y + addend` in each half, rounded once."""

    @abstractmethod
    def merge(self, word: Word, mask: int, bits: Word | int) -> Word:
        """`word & mask | bits`."""

    @abstractmethod
    def at_least_zero(self, number: Word) -> Word:
        """Of an integer."""

    def power_of_two(self, exponent: int) -> int:
        return both((exponent + self.bias) << self.mantissa)

    def multiply(self, x: Word, y: Word | int) -> Word:
        return self.fma(x, y, both(0x8000))  # adding -0.0 changes nothing

    def subtract(self, x: Word, y: Word) -> Word:
        return self.fma(y, self.power_of_two(0) | both(0x8000), x)


class Piece(NamedTuple):
    """Some bits of a pair of codes: those that `mask` keeps of each half of a stored word, once it is shifted."""

    word: int
    left: int  # negative for a shift to the right
    mask: int


class Given(NamedTuple):
    """Some rows of `pack_weight`'s arguments, checked. Scales are float32, and both they and zeros are by group."""

    values: Tensor
    scales: Tensor | None
    zeros: Tensor | None


class Encoded(NamedTuple):
    """What is stored for those rows. A weight is `widen`'s value for its code, times its scale."""

    codes: Tensor  # 16 bits for each weight, of which only those in the format's pieces are set
    scales: Tensor  # float32: one for each group if the format `scales_sums`, and otherwise for each row
    tags: Tensor | None = None  # a byte for each group, which `widen` needs


class WeightFormat(ABC):
    name: str
    bits: int
    values_dtype: str
    scale_dtypes: tuple[str, ...] = FLOATS  # empty if it takes no scales
    group_sizes: tuple[int | None, ...]  # the weights along K that share a scale, the usual first; None is a whole row
    takes_blocks = False  # scales may also come for each block of 128 × 128
    takes_zeros = False
    largest_code: int | None = None  # if `values_dtype` can hold larger ones
    has_tags = False
    scales_sums = True  # False if `widen` applies a group's scale, which leaves the kernel one for each row
    pieces: tuple[tuple[Piece, ...], ...]  # where each of a step's pairs lies in the stored words
    widening_cost: float  # instructions for each step, which the cost model goes by

    @property
    def words_per_step(self) -> int:
        return self.bits * 2 * PAIRS_PER_STEP // 32

    @abstractmethod
    def encode(self, given: Given, torch: ModuleType) -> Encoded:
        """Runs at load, in torch."""

    def blank(self, pairs: Pairs) -> int:
        """The bits that a pair has before its pieces are merged in."""
        return 0

    def prepare(self, tag: Word, pairs: Pairs) -> Word:
        """What `value` needs of a group's tag. A kernel works it out once for the group."""
        return tag

    @abstractmethod
    def value(self, pair: Word, prepared: Word | None, pairs: Pairs) -> Word:
        """Two weights, exactly, from their codes."""

    def widen(self, words: Sequence[Word], prepared: Sequence[Word | None], pairs: Pairs) -> list[Word]:
        """A step's pairs from its stored words. They alternate between two rows, and `prepared` has one for each."""
        widened = []
        for number, pieces in enumerate(self.pieces):
            pair = self.blank(pairs)
            for piece in pieces:
                pair = pairs.merge(_shifted(words[piece.word], piece.left), both(piece.mask), pair)
            widened.append(self.value(pair, prepared[number % 2], pairs))
        return widened

    def store(self, codes: Sequence[Word]) -> list[Word]:
        """The words that hold a step's pairs of codes."""
        words: list[Word] = [0] * self.words_per_step
        for pair, pieces in zip(codes, self.pieces, strict=True):
            for piece in pieces:
                # Masked last, since a shift to the right brings in the sign.
                words[piece.word] |= _shifted(pair, -piece.left) & both(_shifted(piece.mask, -piece.left))
        return words


def _shifted(word: Word, left: int) -> Word:
    if left == 0:
        return word
    return word << left if left > 0 else word >> -left
