"""What `--additional-config` says under "cubinet"."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from vllm.config import VllmConfig

from cubinet.errors import ArgumentError, BundleError
from cubinet.loading import package_folder

_KEY = "cubinet"
_USAGE = (
    '{"cubinet": {"bundle": "DIR_OR_PACKAGE"}}, where "bundle" may be a list, "on_miss" "vllm" or "raise", '
    'and "weights" "float12"'
)
_Name = Annotated[str, msgspec.Meta(min_length=1)]


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    bundle: _Name | Annotated[list[_Name], msgspec.Meta(min_length=1)]
    on_miss: Literal["vllm", "raise"] = "vllm"
    weights: Literal["float12"] | None = None

    def folders(self) -> list[str]:
        return [_folder(name) for name in ([self.bundle] if isinstance(self.bundle, str) else self.bundle)]


def is_asked_for(config: VllmConfig) -> bool:
    # Old releases have no such field, and in any release it may be an object of another plugin's.
    additional = getattr(config, "additional_config", None)
    return isinstance(additional, dict) and _KEY in additional


def options_of(config: VllmConfig) -> Options:
    given = config.additional_config[_KEY]
    try:
        return msgspec.convert(given, Options)
    except msgspec.ValidationError as error:
        raise ArgumentError(f"Cubinet cannot use the options {given!r}: {error}. It takes {_USAGE}") from None


def _folder(name: str) -> str:
    if Path(name).is_dir():
        return name
    try:
        return package_folder(name)
    except BundleError:
        raise BundleError(f"the bundle {name!r} is neither a directory nor an installed package") from None
