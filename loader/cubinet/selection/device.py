"""What selection needs to know about a GPU and its host, as plain data."""

import os
import re
from typing import NamedTuple

from cubinet.errors import ArgumentError
from cubinet.format.schema import Artifact

OLDEST_DRIVER = {12: 12080, 13: 13000}
# Multiprocessors, memory bytes per µs and dense 16-bit multiply-adds per µs per multiprocessor, of a
# typical card: A100, A10, L40S, H100, B200, B300, RTX PRO 6000, GB10.
_TYPICAL = {
    80: (108, 1.8e6, 1.3e6),
    86: (72, 0.5e6, 0.8e6),
    89: (142, 0.75e6, 0.9e6),
    90: (132, 3.1e6, 3.1e6),
    100: (148, 7.0e6, 5.5e6),
    103: (160, 7.0e6, 5.5e6),
    120: (188, 1.6e6, 1.0e6),
    121: (48, 0.25e6, 1.0e6),
}


class Device(NamedTuple):
    """`capability` is 90 for 9.0, and `driver` 12080 for CUDA 12.8."""

    capability: int
    multiprocessors: int
    bandwidth: float
    rate: float
    name: str = ""
    driver: int = 13000
    runtimes: tuple[int, ...] = (13, 12)  # CUDA major versions whose runtime can be loaded, preferred first
    cpu: str = os.uname().machine

    @staticmethod
    def typical(arch: str) -> "Device":
        """A common card of an architecture such as "sm_90"."""
        if not (match := re.fullmatch(r"sm_?(\d{2,3})[af]?", str(arch).lower())):
            raise ArgumentError(f'arch must name a device, such as "sm_90", not {arch!r}')
        capability = int(match[1])
        return Device(capability, *_TYPICAL.get(capability, _TYPICAL[80]))

    @property
    def target(self) -> str | None:
        """The architecture to build for it."""
        if self.capability // 10 == 8:
            return f"sm_{self.capability}" if self.capability in (86, 89) else "sm_80"
        return {9: "sm_90a", 10: "sm_100f", 12: "sm_120f"}.get(self.capability // 10)

    def refusal(self, artifact: Artifact) -> str | None:
        """Why the artifact's code cannot be loaded here, if so."""
        toolchain, built = artifact.toolchain, int(artifact.arch.strip("sm_af"))
        same_family = built // 10 == self.capability // 10 and built <= self.capability
        if not same_family or (artifact.arch.endswith("a") and built != self.capability):
            return f"it is built for {artifact.arch}, and the device is sm_{self.capability}"
        if toolchain.cpu != self.cpu:
            return f"it is built for an {toolchain.cpu} host, and this one is {self.cpu}"
        if self.driver < (oldest := OLDEST_DRIVER.get(toolchain.cuda, toolchain.cuda * 1000)):
            return f"it needs a driver for CUDA {_dotted(oldest)}, and this one supports {_dotted(self.driver)}"
        if toolchain.cuda not in self.runtimes:
            found = " and ".join(f"CUDA {major}" for major in self.runtimes) or "none from 12.8 on"
            return f"it needs the CUDA {toolchain.cuda} runtime, and this process has {found}"
        return None


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
