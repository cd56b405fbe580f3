"""Keeps a user's kernel from reading what its id does not cover, or a stale artifact would be served.

It guards against accidents, and is no sandbox. Nothing here can be undone, so the worker ends with the job.
"""

import os
import sys
import sysconfig
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from enum import Enum, auto
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NoReturn

import cutlass

from cubinet_aot.build.libraries import is_within, location
from cubinet_aot.build.own_sources import ROOTS
from cubinet_aot.build.toolchain import DSL_VARIABLES
from cubinet_aot.errors import BuildError

_PYTHON = (sysconfig.get_path("stdlib") + "/", "<")  # the names of frozen modules start with "<"
_DSL = Path(cutlass.__file__).parent
_MACHINE = (Path("/proc"), Path("/sys"), Path("/dev"))  # where libraries count cores and draw seeds
_PROGRAMS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork", "ctypes.dlopen")
_USE_PARAMETERS = "put the value in the entry's parameters, or in a Python module beside its file"


class _Reader(Enum):
    KERNEL = auto()
    LIBRARY = auto()  # that the kernel imported or called
    COMPILER = auto()  # the toolchain's fingerprint covers it


def _is_pythons(file: str) -> bool:
    return file.startswith(_PYTHON) and "/site-packages/" not in file


class _Guard:
    """An audit hook, an import finder and a check for the environment."""

    def __init__(self, folder: Path, places: Collection[Path]) -> None:
        self.folder = folder
        self.places = {*places, *ROOTS.values(), _DSL}
        self.refusals: list[str] = []

    def reader(self) -> tuple[_Reader, str]:
        """Who is running, and from which line of the kernel. Python's own functions act for their caller."""
        reader = _Reader.KERNEL
        frame: FrameType | None = sys._getframe()
        while frame:
            file = frame.f_code.co_filename
            if file.startswith(f"{_DSL}/"):
                break
            if file.startswith(f"{self.folder}/"):
                return reader, f"{os.path.relpath(file, self.folder)}:{frame.f_lineno}"
            is_import = frame.f_code.co_name == "<module>" and not file.startswith("<string")
            if is_import or not (_is_pythons(file) or file == __file__):
                reader = _Reader.LIBRARY
            frame = frame.f_back
        return _Reader.COMPILER, ""

    def refuse(self, line: str, act: str, fix: str = _USE_PARAMETERS) -> NoReturn:
        self.refusals.append(f"{line} {act}, which the kernel's id cannot cover; {fix}")
        raise BuildError(self.refusals[-1])

    def is_covered(self, path: Path) -> bool:
        if path.is_relative_to(self.folder):
            # Only Python files were copied here. That another is absent says nothing of the user's own folder.
            return "__pycache__" in path.parts or os.access(path, os.F_OK)
        return _is_pythons(str(path)) or is_within(path, self.places)

    def check_file(self, file: str | bytes | os.PathLike[str], *, by_libraries_too: bool) -> None:
        reader, line = self.reader()
        if reader is _Reader.COMPILER:
            return
        path = Path(os.path.abspath(os.fsdecode(file)))  # noqa: PTH100  (`resolve` would look at the disk)
        if reader is _Reader.LIBRARY and (not by_libraries_too or is_within(path, _MACHINE)):
            return
        if not self.is_covered(path):
            self.refuse(line, f"reads the file {str(path).removeprefix(f'{self.folder}/')}")

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            file, _, flags = arguments
            if not isinstance(file, int) and flags & os.O_ACCMODE != os.O_WRONLY:
                self.check_file(file, by_libraries_too=True)
        elif event in ("os.listdir", "os.scandir"):
            is_import = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
            if not is_import:
                self.refuse_the_kernel("lists a folder")
        elif event in _PROGRAMS:
            self.refuse_the_kernel("runs another program")
        elif event == "socket.connect":
            self.refuse_the_kernel("uses the network")

    def refuse_the_kernel(self, act: str) -> _Reader:
        """Returns who else it is."""
        reader, line = self.reader()
        if reader is _Reader.KERNEL:
            self.refuse(line, act)
        return reader

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        reader, line = self.reader()
        if reader is _Reader.COMPILER:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        file = location(spec) if spec else None
        if file is None or self.is_covered(file):
            return spec
        if reader is _Reader.KERNEL:
            fix = "copy or link it beside the entry's file, or install it (not as editable), and use a plain `import`"
            self.refuse(line, f"imports {name} from {file}", fix)
        raise ModuleNotFoundError(f"{name} is no requirement of a package that the kernel imports", name=name)

    def install(self) -> None:
        sys.addaudithook(self.audit)
        sys.meta_path.insert(0, self)
        self._watch_environment()
        self._watch_stat()

    def _watch_environment(self) -> None:
        guard = self

        class Watched(os._Environ[Any]):
            """The kernel is refused, and for a library nothing is set."""

            def __getitem__(self, key: str | bytes) -> Any:
                name = os.fsdecode(key)
                if not name.startswith(DSL_VARIABLES):
                    reader = guard.refuse_the_kernel(f"reads the environment variable {name}")
                    if reader is _Reader.LIBRARY:
                        raise KeyError(key)
                return super().__getitem__(key)

            def __iter__(self) -> Iterator[Any]:
                reader = guard.refuse_the_kernel("reads the environment")
                return iter(()) if reader is _Reader.LIBRARY else super().__iter__()

        os.environ.__class__ = Watched
        os.environb.__class__ = Watched

    def _watch_stat(self) -> None:
        """Whether a file exists is an input too, and `stat` has no audit event."""
        stat = os.stat

        def watched(path: Any, **options: Any) -> os.stat_result:
            if not isinstance(path, int) and not os.access(os.fsdecode(path) + "/", os.F_OK):  # so, not a folder
                self.check_file(path, by_libraries_too=False)
            return stat(path, **options)

        os.stat = watched


@contextmanager
def confined(sources: Mapping[str, bytes], places: Collection[Path]) -> Iterator[None]:
    """Makes a user's files importable. They may also read the packages in `places`, and nothing else."""
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        folder = Path.cwd()
        for name, text in sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text)
        sys.path.insert(0, str(folder))
        sys.pycache_prefix = None  # so that a module's bytecode lies within its package
        guard = _Guard(folder, places)
        guard.install()
        try:
            yield
        finally:
            # The kernel may have caught the refusal, or the DSL wrapped it in an error of its own.
            if guard.refusals:
                raise BuildError(guard.refusals[0])
