"""The docs' tables of the entry ABI."""

import subprocess
import sys

import pytest

from cubinet_aot.families import entry_table
from tests.support import ROOT, write

PAGE = (ROOT / "docs/bundle.md").read_text()


def test_the_page_is_current():
    assert entry_table.updated(PAGE) == PAGE, "run python -m cubinet_aot.families.entry_table docs/bundle.md"


def test_the_command_mends_a_stale_page(tmp_path):
    stale = PAGE.replace("| stream |", "| river |")
    assert stale != PAGE
    page = write(tmp_path / "bundle.md", stale)
    subprocess.run([sys.executable, "-m", entry_table.__name__, page], check=True)
    assert page.read_text().strip() == PAGE.strip()


def test_a_gemms_slots_are_listed_in_the_order_of_the_call():
    gemm = PAGE.partition("### `gemm`")[2].partition("###")[0]
    starts = ["tensor | `a`", "integer | `offsets`", "integer | `scale_a`", "stream |", "address | `out`", "scalar |"]
    places = [gemm.index(f"| {start}") for start in starts]
    assert places == sorted(places)


@pytest.mark.parametrize("page", ["# Nothing", entry_table.START, entry_table.END + entry_table.START])
def test_a_page_without_its_markers_is_refused(page):
    with pytest.raises(ValueError, match="needs the line"):
        entry_table.updated(page)
