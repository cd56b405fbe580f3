"""Finds a checkpoint's small files, on disk or on the Hugging Face Hub. It reads no weights."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

from cubinet_aot.errors import ManifestError

Json = dict[str, Any]
CONFIG = "config.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_TIMEOUT = 10  # seconds
_MAX_JSON_BYTES = 2**26
_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # by the names that safetensors gives them


def _with_floats(values: Json) -> Json | float:
    """JSON has no infinity, so transformers saves one as {"__float__": "Infinity"}."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values


def _read_json(path: Path, where: str) -> Json:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ManifestError(f"{where}: is too large to be a config; name the {CONFIG}, or its folder")
        values = json.loads(path.read_bytes(), object_hook=_with_floats)
    except OSError as error:
        raise ManifestError(f"{where}: {error.strerror}") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise ManifestError(f"{where}: is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise ManifestError(f"{where}: is not a JSON object")
    return values


def _element_counts(path: Path) -> Counter[str]:
    """By dtype, from the header of a safetensors file."""
    counts: Counter[str] = Counter()
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            for name, tensor in json.loads(file.read(min(length, _MAX_JSON_BYTES))).items():
                if name != "__metadata__":
                    counts[tensor["dtype"]] += prod(tensor["shape"])
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ManifestError(f"{path}: has no safetensors header to take the dtype from; give --dtype") from error
    return counts


class Checkpoint:
    """A config, and the files beside it. `where` begins its errors."""

    def __init__(self, config_file: Path, where: str) -> None:
        self.config_file = config_file
        self.where = where
        self.config = _read_json(config_file, where)

    def setting(self, key: str) -> object:
        """The config's own, or else its language model's."""
        text = self.config.get("text_config")
        return self.config.get(key) or (text.get(key) if isinstance(text, dict) else None)

    def has(self, name: str) -> bool:
        return (self.config_file.parent / name).is_file()

    def read(self, name: str) -> Json:
        path = self._file(name)
        return _read_json(path, str(path))

    def stored_dtype(self) -> str | None:
        """The float that most of its weights are saved in, if it has safetensors."""
        counts = self._element_counts()
        floats = {ours: counts[theirs] for theirs, ours in _FLOATS.items() if theirs in counts}
        return max(floats, key=floats.__getitem__, default=None)

    def _file(self, name: str) -> Path:
        return self.config_file.parent / name

    def _element_counts(self) -> Mapping[str, int]:
        folder = self.config_file.parent
        files = [*folder.glob("model.safetensors"), *folder.glob("model-*.safetensors")]
        return sum(map(_element_counts, files), Counter[str]())


class _OnHub(Checkpoint):
    """Its files are downloaded as they are asked for."""

    def __init__(self, name: str, files: set[str]) -> None:
        self._name = name
        self._files = files
        if not self.has(CONFIG):
            raise ManifestError(f"{name}: has no {CONFIG} on the Hugging Face Hub")
        super().__init__(self._file(CONFIG), name)

    def has(self, name: str) -> bool:
        return name in self._files

    def _file(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        with _asking_the_hub(f"{self._name}: its {name} could not be downloaded"):
            return Path(hf_hub_download(self._name, name))

    def _element_counts(self) -> Mapping[str, int]:
        from huggingface_hub import get_safetensors_metadata

        if not self.has("model.safetensors") and not self.has("model.safetensors.index.json"):
            return {}
        with _asking_the_hub(f"{self._name}: its safetensors headers could not be read, so give --dtype"):
            return dict(get_safetensors_metadata(self._name).parameter_count.items())


@contextmanager
def _asking_the_hub(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors and those of its transport have no common base
        lines = [line for line in str(error).splitlines() if line]
        raise ManifestError(f"{failure} ({' '.join(lines[:2]) or type(error).__name__})") from error


def _from_hub(name: str) -> Checkpoint:
    from huggingface_hub import model_info, try_to_load_from_cache

    failure = f"{name}: is no file or folder, and the Hugging Face Hub gave no model of that name"
    with _asking_the_hub(failure):
        cached = try_to_load_from_cache(name, CONFIG)
    try:
        # Unlike a download, this is not retried, so a mistake fails at once on a machine with no network.
        with _asking_the_hub(failure):
            files = model_info(name, timeout=_HUB_TIMEOUT).siblings or []
    except ManifestError:
        if not isinstance(cached, str):
            raise
        return Checkpoint(Path(cached), name)
    return _OnHub(name, {each.rfilename for each in files})


def _is_hub_name(text: str) -> bool:
    """A mistyped path, such as one into a folder that exists, is not sent to the hub."""
    path = Path(text)
    return bool(_HUB_NAME.fullmatch(text)) and path.suffix != ".json" and not Path(path.parts[0]).exists()


def find(source: str) -> Checkpoint:
    """`source` is a config file, the folder that holds one, or a model's name on the hub."""
    if _is_hub_name(source):
        return _from_hub(source)
    path = Path(source)
    config_file = path / CONFIG if path.is_dir() else path
    return Checkpoint(config_file, str(config_file))
