"""Finds and traces the epilogue that a manifest names."""

import os
import runpy
import sys
import sysconfig
import traceback
from contextlib import redirect_stdout
from pathlib import Path

import msgspec

from cubinet.epilogue.built_in import BUILT_IN
from cubinet.epilogue.tracing import Epilogue, EpilogueError
from cubinet.format import schema
from cubinet.format.schema import Graph
from cubinet_aot.families.values import BadValue, not_among

_NOT_THE_USERS = (
    "<",
    str(Path(schema.__file__).parents[1]) + "/",
    str(Path(__file__).parents[1]) + "/",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
)


class EpilogueFiles:
    """Runs each file once. What it prints goes to standard error, since standard output may be JSON."""

    def __init__(self) -> None:
        self._files: dict[Path, dict[str, object]] = {}

    def graph(self, reference: str, folder: Path) -> Graph | None:
        """`reference` is "none", a built-in, "file.py:function" or a recorded "graph.json", relative to `folder`."""
        if reference.endswith(".json"):
            return _recorded(folder / reference)
        file, colon, name = reference.rpartition(":")
        if not colon:
            if name.lower() not in ("none", *BUILT_IN):
                raise BadValue(not_among(name, ("none", *BUILT_IN, "FILE.py:function")))
            return BUILT_IN[name.lower()].trace() if name.lower() in BUILT_IN else None
        path = folder / file
        if not os.path.isfile(path):  # noqa: PTH113  (`Path.is_file` raises on a name that is too long)
            raise BadValue(f"there is no file {path}")
        namespace = self._run(path)
        if not isinstance(found := namespace.get(name), Epilogue):
            names = ", ".join(key for key, value in namespace.items() if isinstance(value, Epilogue)) or "none"
            raise BadValue(f"{path} has no function {name!r} marked with @epilogue(...); it has {names}")
        code = found.function.__code__
        definition = f"{code.co_filename}:{code.co_firstlineno}"
        if found.function.__name__ in ("none", *BUILT_IN):
            raise BadValue(f"{definition}: {found.function.__name__} is the name of a built-in epilogue; rename it")
        try:
            with redirect_stdout(sys.stderr):
                return found.trace()
        except (Exception, SystemExit) as error:
            raise BadValue(_located(error, definition)) from error

    def _run(self, path: Path) -> dict[str, object]:
        if path not in self._files:
            # As for a script, modules beside the file can be imported; they are forgotten afterwards.
            folder = str(path.parent.absolute())
            modules = set(sys.modules)
            dont_write_bytecode = sys.dont_write_bytecode
            sys.path.insert(0, folder)
            sys.dont_write_bytecode = True
            try:
                with redirect_stdout(sys.stderr):
                    self._files[path] = runpy.run_path(str(path))
            except (Exception, SystemExit) as error:
                raise BadValue(_located(error, str(path))) from error
            finally:
                for name in [name for name in set(sys.modules) - modules if _was_found_in(Path(folder), name)]:
                    del sys.modules[name]
                sys.path.remove(folder)
                sys.dont_write_bytecode = dont_write_bytecode
        return self._files[path]


def _recorded(path: Path) -> Graph:
    try:
        graph = msgspec.json.decode(path.read_bytes(), type=Graph)
    except (OSError, ValueError) as error:
        raise BadValue(f"{path} is not an epilogue that kernels.record() saved: {error}") from error
    if graph.name in ("none", *BUILT_IN):
        raise BadValue(f"{path}: {graph.name} is the name of a built-in epilogue")
    return graph


def _was_found_in(folder: Path, module: str) -> bool:
    spec = getattr(sys.modules.get(module.partition(".")[0]), "__spec__", None)
    places = (spec.submodule_search_locations or [spec.origin or "/"]) if spec else []
    return any(Path(place).parent == folder for place in places)


def _located(error: BaseException, default: str) -> str:
    """The message, after the last of the user's lines that led to it."""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_NOT_THE_USERS)
    ]
    where = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else default
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {error.msg}"
    return f"{where}: {error if isinstance(error, EpilogueError) else f'{type(error).__name__}: {error}'}"
