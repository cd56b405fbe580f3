"""Finds the compiler that workers will use, and fingerprints it, without importing it."""

import ctypes
import os
import shlex
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from cubinet.format.schema import Toolchain, sha256
from cubinet_aot.errors import BuildError

DSL_VARIABLES = ("CUTE_", "CUTLASS_")  # how the names of its settings in the environment begin
_DSL = "nvidia-cutlass-dsl"
_CUDA_RUNTIMES = {
    12: ("nvidia-cuda-runtime-cu12", "nvidia/cuda_runtime/lib/libcudart.so.12"),
    13: ("nvidia-cuda-runtime", "nvidia/cu13/lib/libcudart.so.13"),
}


def c_compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def _distribution(name: str) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise BuildError(f"building needs the package {name}; install cubinet[build]") from None


def libraries(cuda: int) -> list[Path]:
    """What an artifact is linked against."""
    files = [
        (f"{_DSL}-libs-cu{cuda}", f"nvidia_cutlass_dsl/cu{cuda}/lib/libcuda_dialect_runtime_static.a"),
        _CUDA_RUNTIMES[cuda],
        ("apache-tvm-ffi", "tvm_ffi/lib/libtvm_ffi.so"),
    ]
    return [Path(str(_distribution(name).locate_file(file))) for name, file in files]


def _cuda_in_use() -> int:
    """The DSL takes the newest of its compilers that this machine's driver, if any, supports."""
    installed = [major for major in _CUDA_RUNTIMES if any(metadata.distributions(name=f"{_DSL}-libs-cu{major}"))]
    driver = ctypes.c_int(99_000)  # with no driver, every compiler is usable
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    if not (usable := [major for major in installed if major <= driver.value // 1000]):
        raise BuildError(f"{_DSL} has no compiler that works with this machine's CUDA driver")
    return max(usable)


def _linker() -> str:
    try:
        runs = [
            subprocess.run([*c_compiler(), flag], capture_output=True, check=True)
            for flag in ("-dumpversion", "-Wl,--version")
        ]
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"linking needs a C compiler, and {shlex.join(c_compiler())} does not run: {error}") from error
    return repr([run.stdout.partition(b"\n")[0] for run in runs])


def detect(cuda: int | None = None) -> Toolchain:
    """With `cuda`, fail unless that major version is the one in use."""
    version = _distribution(_DSL).version
    in_use = _cuda_in_use()
    if cuda not in (None, in_use):
        raise BuildError(
            f"CUDA {cuda} was asked for, and this environment compiles with CUDA {in_use}. The DSL takes its "
            "newest compiler that the driver supports; `make artifacts CUDA=12` sets up an environment for 12"
        )
    libraries(in_use)  # names a missing package before any worker starts
    # A wheel's RECORD holds a hash of each of its files; the version alone does not identify them.
    records = "".join(
        _distribution(f"{_DSL}-libs-{part}").read_text("RECORD") or "" for part in ("base", "core", f"cu{in_use}")
    )
    files = sorted(
        line for line in records.splitlines() if line.startswith("nvidia_cutlass_dsl/") and "sha256=" in line
    )
    return Toolchain(version, in_use, os.uname().machine, sha256("\n".join([*files, _linker()]).encode())[:20])
