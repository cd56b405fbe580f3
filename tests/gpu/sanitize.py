"""Runs artifacts under compute-sanitizer: python -m tests.gpu.sanitize memcheck|racecheck [PROCESSES]

memcheck takes every artifact. racecheck is far slower, and takes one of each kind of design.
"""

import os
import subprocess
import sys

import cubinet
from cubinet_aot.qualify import qualify
from tests.gpu.support import DEFAULT, EXTRA


def kind(artifact):
    design, graph = artifact.design, artifact.epilogue
    modes = artifact.grouped, artifact.block_scaled, bool(graph and graph.reductions)
    return artifact.family, design.schedule, design.swap, design.store, *modes


def run_share(tool, number, total):
    kernels = cubinet.load(DEFAULT, EXTRA)
    artifacts = kernels.find(arch=kernels.device(), where=lambda each: not each.signature)
    if tool == "racecheck":
        largest_first = sorted(artifacts, key=lambda each: -each.resources.shared_memory)
        artifacts = [*reversed({kind(each): each for each in largest_first}.values())]
    for artifact in artifacts[number::total]:
        assert qualify(kernels, artifact) == []
        print("ran", artifact.name, flush=True)


def main(tool, total="8"):
    ours = ["--kernel-name", "kns=cubinet_", "--kernel-name", "kns=kernel_cutlass"]
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *ours, sys.executable, "-c"]
    # Torch's allocator would put many tensors in one allocation, and so hide a stray access.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    code = "from tests.gpu.sanitize import run_share; run_share({!r}, {}, {})"
    shares = [
        subprocess.Popen([*command, code.format(tool, i, int(total))], env=environment) for i in range(int(total))
    ]
    return any([share.wait() for share in shares])  # noqa: C419  (each is waited for)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
