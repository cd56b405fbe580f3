"""How vLLM finds the plugin, and what it is told when it asks wrongly."""

import pickle
import shutil
import sys
from importlib.metadata import entry_points

import pytest
import vllm
from vllm.compilation.caching import aot_compile_hash_factors

import cubinet
from cubinet.vllm import plugin
from tests.support import MANIFESTS, PYTHONPATH, ROOT, run_python, synthetic_bundle
from tests.vllm import checkpoints
from tests.vllm.cpu import worker
from tests.vllm.support import loader_of

NOT_ASKED = """
import sys, vllm
from vllm.config import DeviceConfig, VllmConfig
from vllm.plugins import load_general_plugins

vllm.__version__ = "0.5.1"
load_general_plugins()
VllmConfig(device_config=DeviceConfig("cpu"), additional_config={"another": 1})
print([name for name in ("cubinet.vllm.plugin", "cubinet.vllm.engine") if name in sys.modules])
"""

IN_A_WORKER = """
import pickle, sys
from vllm.plugins import load_general_plugins
from vllm.v1.worker.worker_base import WorkerBase

load_general_plugins()
config = pickle.loads(open(sys.argv[1], "rb").read())
before = "cubinet.vllm.engine" in sys.modules
WorkerBase(config, local_rank=0, rank=0, distributed_init_method="")
print(before, "cubinet.vllm.engine" in sys.modules)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    checkpoints.write(folder, "bfloat16", worker.SIZE)
    return folder


def test_installing_registers_the_entry_point():
    assert entry_points(group="vllm.general_plugins")["cubinet"].load() is plugin.register


def test_nothing_is_imported_or_refused_until_an_engine_asks():
    assert run_python(NOT_ASKED).splitlines()[-1] == "['cubinet.vllm.plugin']"


def test_a_worker_that_is_sent_its_config_sets_the_plugin_up(model, options, tmp_path):
    (tmp_path / "config").write_bytes(pickle.dumps(worker.configured(model, options)))
    code = f"import tests.vllm.cpu\n{IN_A_WORKER}"
    assert run_python(code, tmp_path / "config", path=f"{PYTHONPATH}:{ROOT}").splitlines()[-1] == "False True"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("artifacts", "Expected `object`, got `str`"),
        ({}, "missing required field `bundle`"),
        ({"bundle": []}, r"length >= 1 - at `\$.bundle`"),
        ({"bundle": ""}, r"length >= 1 - at `\$.bundle`"),
        ({"bundle": "a", "bundel": "b"}, "unknown field `bundel`"),
        ({"bundle": "a", "on_miss": "torch"}, r"'torch' - at `\$.on_miss`"),
    ],
)
def test_bad_options_are_refused_as_the_config_is_made(given, cause, model):
    with pytest.raises(ValueError, match=f"Cubinet cannot use the options .*{cause}"):
        worker.configured(model, given)


def test_so_is_a_bundle_that_is_not_there(model, tmp_path):
    with pytest.raises(cubinet.BundleError, match="'no/such' is neither a directory nor an installed package"):
        worker.configured(model, {"bundle": "no/such"})
    with pytest.raises(cubinet.BundleError, match=r"cannot read .*index\.json"):
        worker.configured(model, {"bundle": str(tmp_path)})


def test_so_is_a_loader_that_would_pass_the_plugin_by(model, options):
    with pytest.raises(ValueError, match="--load-format modelexpress"):
        worker.configured(model, options, load_format="modelexpress")


def test_so_is_an_unsupported_release(model, options, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.1")
    with pytest.raises(cubinet.Error, match=r"supports vLLM 0\.26.*this is 0\.99\.1"):
        worker.configured(model, options)


def test_a_bundle_may_be_a_package(model, bundle, monkeypatch, tmp_path):
    shutil.copytree(bundle, tmp_path / "my_kernels")
    (tmp_path / "my_kernels/__init__.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    assert loader_of(worker.load(worker.configured(model, {"bundle": "my-kernels"})).lm_head)


def test_the_compile_cache_key_covers_the_bundles_content(model, tmp_path):
    def key(*manifests):
        synthetic_bundle(tmp_path, *(MANIFESTS / f"{name}.toml" for name in manifests))
        config = worker.configured(model, {"bundle": str(tmp_path)}, compiled=True)
        models.append(worker.load(config))  # so that the next loader is a twin, which must not count
        return aot_compile_hash_factors(config)

    models = []
    assert key("default") == key("default") != key("default", "quantized")
