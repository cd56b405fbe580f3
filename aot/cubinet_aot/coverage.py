"""Proves that a bundle serves a workload at every M, by trying one M of each kind that artifacts tell apart."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct, field

from cubinet.bundle import Catalog
from cubinet.device import Device
from cubinet.errors import NoKernelError
from cubinet.problems.view import MAX_ALIGNMENT, power_of_two_in
from cubinet.selection import Selector
from cubinet_aot.workload import Layer, joined


class Span(Struct):
    """Values of M, both ends included."""

    first: int = field(name="from")
    last: int = field(name="to")
    step: int

    def __str__(self) -> str:
        if self.first == self.last:
            return str(self.first)
        return f"{self.first}..{self.last}" + f" in steps of {self.step}" * (self.step > 1)


class Gap(Struct):
    """Where one layer is not served. `reason` is the loader's error for one such M."""

    workload: str
    op: str
    shape: tuple[int, int]
    dtype: str
    arch: str
    m: list[Span]
    reason: str

    def __str__(self) -> str:
        where = f"{self.workload}: {self.op} {list(self.shape)} in {self.dtype} on {self.arch}"
        return f"{where} misses M = {', '.join(map(str, self.m))}\n{self.reason}"


def alike(span: range) -> Iterator[list[range]]:
    """Cuts `span` into runs, and each run into interleaved ranges within which a problem's traits do not change.

    Traits see M in two ways: a single row has no stride, and an artifact may need a multiple of a power of two.
    """
    for run in filter(None, (span[:1], span[1:]) if span.start == 1 else (span,)):
        firsts = {power_of_two_in(m): m for m in reversed(run[:MAX_ALIGNMENT])}
        yield [range(m, run.stop, min(2 * power, MAX_ALIGNMENT)) for power, m in firsts.items()]


def _gap(selector: Selector, layer: Layer, device: Device) -> Gap | None:
    case, missed, reasons = layer.case, list[range](), dict[int, str]()
    for kinds in (kinds for span in layer.spans for kinds in alike(span)):
        for kind in kinds:
            try:
                selector.choose(case._replace(m=kind.start).problem(), device)
            except NoKernelError as error:
                reasons[kind.start] = str(error)
        failed = [kind for kind in kinds if kind.start in reasons]
        whole = range(min(kind.start for kind in kinds), kinds[0].stop)
        missed += [whole] if failed == kinds else failed
    if not missed:
        return None
    spans = [Span(each.start, each[-1], each.step) for each in joined(missed)]
    # The remedy for the most demanding M also serves the others.
    hardest = min(reasons, key=lambda m: (m == 1, power_of_two_in(m), m))
    return Gap(case.name, case.op, case.shape, case.dtype, f"sm_{device.capability}", spans, reasons[hardest])


def gaps(catalog: Catalog, layers: Sequence[Layer], devices: Iterable[Device]) -> list[Gap]:
    """For dense tensors at aligned addresses, as torch allocates them."""
    selector = Selector(catalog)
    return [gap for device in devices for layer in layers if (gap := _gap(selector, layer, device))]
