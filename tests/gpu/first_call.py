"""Run in a new process: opens a bundle, forks, and captures the child's very first call while watching for effects."""

import os
import sys

import torch

import cubinet
from tests.gpu.support import DEFAULT, small_integers

effects = []


def watch(event, args):
    is_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if is_write or event.startswith(("subprocess.", "socket.", "os.exec", "os.posix_spawn", "os.system", "os.mkdir")):
        effects.append((event, args))


sys.dont_write_bytecode = True
sys.addaudithook(watch)
kernels = cubinet.load(DEFAULT)
assert "tvm_ffi" not in sys.modules and not torch.cuda.is_initialized()
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

a, b, graph = small_integers(256, 128), small_integers(128, 512), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = kernels.gemm(a, b)
graph.replay()
assert effects == [], effects
assert "cutlass" not in sys.modules
assert torch.equal(out, a @ b)
