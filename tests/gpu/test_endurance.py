"""A million mixed calls from eight threads, each on a stream of its own."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from tests.gpu.support import normal

THREADS, CALLS, CHECK_EVERY = 8, 1_000_000, 37


def mixed_calls(kernels):
    weight, bias, experts = normal(256, 512), normal(256), normal(2, 256, 512).mT
    fp8, one = weight.to(torch.float8_e4m3fn).T, torch.ones(1, device="cuda")
    calls = []
    for m in (1, 9, 70, 300):
        x, odd, offsets = normal(m, 512), normal(m, 513)[:, 1:], torch.tensor([m // 3, m], device="cuda").int()
        calls += [
            partial(kernels.gemm, x, weight.T),
            partial(kernels.gemm, odd, weight.T),
            partial(kernels.linear, x, weight, bias, activation="gelu"),
            partial(kernels.gated_linear, x, weight),
            partial(kernels.scaled_gemm, x.to(fp8.dtype), fp8, one, one),
            partial(kernels.grouped_gemm, x, experts, offsets),
            partial(kernels.copy, x.T, out_dtype=torch.float32),
        ]
    return calls


def memory():
    torch.cuda.synchronize()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


def test_results_stay_right_and_memory_stays_flat(kernels):
    lanes = [(torch.cuda.Stream(), mixed_calls(kernels)) for _ in range(THREADS)]
    serial = [[call() for call in calls] for _, calls in lanes]
    torch.cuda.synchronize()

    def count_wrong(count, lane, expected):
        stream, calls = lane
        with torch.cuda.stream(stream):
            wrong = torch.zeros((), dtype=torch.int64, device="cuda")
            for i in range(count // THREADS):
                result = calls[i % len(calls)]()
                if i % CHECK_EVERY == 0:
                    wrong += (result != expected[i % len(calls)]).sum()
            return int(wrong)

    with ThreadPoolExecutor(THREADS) as threads:
        assert not any([*threads.map(partial(count_wrong, CALLS // 50), lanes, serial)])
        before = memory()
        assert not any([*threads.map(partial(count_wrong, CALLS), lanes, serial)])
        after = memory()
    print(f"resident, allocated and reserved bytes: {before}, then {after}")
    assert after[0] - before[0] < 8 * CALLS and after[1] <= before[1] and after[2] <= before[2]
