"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Folder = Annotated[Path, Argument(metavar="BUNDLE", help="A bundle's directory.")]
Only = Annotated[list[str] | None, Option(metavar="GLOB", help="Keep entries or variants whose name matches.")]
