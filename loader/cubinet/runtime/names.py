"""How a traced graph names the loader or the plan that runs its calls: by content, so that it holds in any process."""

import threading
import weakref
from functools import lru_cache
from typing import Generic, Literal, TypeVar

import msgspec

from cubinet.errors import BundleError

T = TypeVar("T")


class Settings(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that decides a loader's results. The fields are `load`'s arguments."""

    digest: tuple[str, ...]
    on_miss: Literal["raise", "torch"] = "raise"
    batch_invariant: bool = False

    def __str__(self) -> str:
        return f"cubinet.load(..., on_miss={self.on_miss!r}, batch_invariant={self.batch_invariant})"


class Decision(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that a plan holds. It has no artifact if its problem is empty."""

    geometry: tuple[tuple[str, str], ...]  # what must stay the same from call to call, and how it was
    artifact: str | None = None
    schedule: tuple[int, ...] | None = None
    is_alternative: bool = False


class Name(msgspec.Struct, frozen=True, omit_defaults=True):
    settings: Settings
    twin: int = 0  # tells apart like loaders in one process, so that each counts its own calls
    plan: Decision | None = None

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()


@lru_cache(maxsize=1024)
def parsed(name: str) -> Name:
    try:
        return msgspec.json.decode(name, type=Name)
    except msgspec.DecodeError:
        raise BundleError(f"the graph was saved by another version of Cubinet, as {name!r}; trace it again") from None


class OpenLoaders(Generic[T]):
    """The loaders that are alive in this process."""

    def __init__(self) -> None:
        self._by_name: weakref.WeakValueDictionary[str, T] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def add(self, settings: Settings, loader: T) -> Name:
        with self._lock:
            name = Name(settings)
            while str(name) in self._by_name:
                name = Name(settings, name.twin + 1)
            self._by_name[str(name)] = loader
        return name

    def find(self, name: str) -> T:
        """The loader of that name, or of that plan. If it is gone, any that gives the same results."""
        if loader := self._by_name.get(name):
            return loader
        wanted = parsed(name)
        if loader := self._by_name.get(_without_plan(name)):
            return loader
        with self._lock:
            loaders = [*self._by_name.items()]
        for other, loader in loaders:
            if parsed(other).settings == wanted.settings:
                return loader
        raise BundleError(
            f"this graph runs on {wanted.settings}, of the bundles whose index.json has the SHA-256 "
            f"{' and '.join(wanted.settings.digest)}. "
            "No such loader is open in this process: load it, and keep it alive"
        )


@lru_cache(maxsize=1024)
def _without_plan(name: str) -> str:
    return str(msgspec.structs.replace(parsed(name), plan=None))
