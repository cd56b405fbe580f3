"""Run in a new process: a forked worker with no privileges and no PATH serves a model from a read-only bundle."""

import copy
import os
import sys

import torch

import cubinet
from benchmarks import models

NOBODY = 65534
name, bundle = sys.argv[1:]
torch.set_grad_enabled(False)
kernels = cubinet.load(bundle)
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

os.environ["PATH"] = ""
if os.getuid() == 0:
    os.setgid(NOBODY)
    os.setuid(NOBODY)
assert not os.access(bundle, os.W_OK)

model = models.build(name)
exact, before = models.Decoder(copy.deepcopy(model).float(), 2), dict(model.state_dict())
stock = models.errors(model, exact)
report = cubinet.accelerate(model, kernels)
ours = models.errors(model, exact)
print(name, report, "stock", stock, "cubinet", ours)

assert len(report.taken) == {"llama": 4 * 7 + 1, "gpt2": 12 * 4 + 1}[name] and not report.left
assert {key: value.data_ptr() for key, value in model.state_dict().items()} == {
    key: value.data_ptr() for key, value in before.items()
}
assert kernels.stats().hits and not kernels.stats().misses
assert all(ours[run] <= 1.1 * stock[run] < 0.1 for run in stock)
