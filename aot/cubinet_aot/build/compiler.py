"""Compiles and links one variant. Runs in a worker."""

import pkgutil
import shlex
import subprocess
import tempfile
import warnings
from pathlib import Path

import cutlass
import msgspec
from cutlass import cute

from cubinet.format.schema import CUBIN_FILE, ENTRY, LIBRARY_FILE, META_FILE, Artifact, Resources, sha256
from cubinet_aot.build.cubin import capability_of, inspect_cubin
from cubinet_aot.build.job import SYMBOL_PREFIX, Job
from cubinet_aot.build.toolchain import c_compiler, libraries
from cubinet_aot.errors import BuildError

_OBJECT_FILE = "kernel.o"
_OPTIONS = "--enable-tvm-ffi --keep-cubin --divmod-semantics=legacy"
# Left alone, the host code would use every instruction of the build machine's CPU.
_HOST_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}
# With `-z now`, a CUDA runtime that is too old fails at load and not at some later launch.
_LINK = "-shared -s -Wl,-z,defs,-z,now,-z,nodelete,-z,noexecstack,--gc-sections,--exclude-libs,ALL,--build-id=none"


def _link(scratch: Path, cuda: int) -> bytes:
    # With relative names, the scratch folder's own stays out of the library.
    command = [*c_compiler(), *_LINK.split(), "-o", LIBRARY_FILE, _OBJECT_FILE, *map(str, libraries(cuda))]
    linker = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if linker.returncode:
        raise BuildError(f"linking failed: {linker.stderr.strip()}")
    return (scratch / LIBRARY_FILE).read_bytes()


def compile_job(job: Job) -> dict[str, bytes]:
    """The artifact's files, by name."""
    variant = job.variant
    toolchain = job.toolchain
    if cutlass.CUDA_VERSION.major != toolchain.cuda:
        raise BuildError(f"the compiler is CUDA {cutlass.CUDA_VERSION.major}, and the build is for {toolchain.cuda}")
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        kernel = pkgutil.resolve_name(job.kernel)(variant)
        if job.user_code is None:
            kernel.kernel.set_name_prefix(
                SYMBOL_PREFIX + job.label, remove_cutlass_symbol=True, keep_mangled_name=False
            )
            warnings.simplefilter("error")  # for our own kernels only
        options = f"{_OPTIONS} --gpu-arch {variant.arch} --dump-dir {shlex.quote(scratch)}"
        compiled = cute.compile(kernel, *kernel.fake_arguments(), options=options)
        compiled.export_to_c(
            f"{scratch}/{_OBJECT_FILE}", ENTRY, export_only_tvm_ffi_symbols=True, host_cpu=_HOST_CPUS[toolchain.cpu]
        )
        files = {LIBRARY_FILE: _link(Path(scratch), toolchain.cuda), CUBIN_FILE: bytes(compiled.__cubin__)}

    cubin = inspect_cubin(files[CUBIN_FILE])
    if cubin.capability != capability_of(variant.arch):
        raise BuildError(f"the cubin is for sm_{cubin.capability}, and {variant.arch} was asked for")
    if cubin.stack and not job.may_spill:
        raise BuildError(f"it spills registers: {cubin.stack} bytes of stack for each thread; use a smaller tile")
    shared_memory = kernel.launched_shared_memory(compiled.ir_module) if job.user_code else kernel.shared_memory
    artifact = Artifact(
        **msgspec.structs.asdict(variant),
        id=job.id,
        name=job.label,
        resources=Resources(registers=cubin.registers, shared_memory=shared_memory, spilled=cubin.stack),
        toolchain=toolchain,
        digests={name: sha256(data) for name, data in files.items()},
    )
    # The record is written first, as it proves whose folder it is if the build is then interrupted.
    return {META_FILE: msgspec.json.format(msgspec.json.encode(artifact, order="deterministic")) + b"\n"} | files
