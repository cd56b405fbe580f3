"""Stands in for the compile worker. `FAULT="crash float16"` makes it crash on the variants of that dtype."""

import os
import signal
import sys

import msgspec

from cubinet.format.schema import CUBIN_FILE, LIBRARY_FILE, META_FILE, Artifact, Resources, sha256
from cubinet_aot.build.job import Job, Outcome


def answer(job):
    fault, _, dtype = os.environ.get("FAULT", "").partition(" ")
    if job.variant.operands["out"].dtype == dtype:
        if fault == "fail":
            return Outcome(error="ptxas said no")
        print("last words", file=sys.stderr, flush=True)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "exit":
            sys.exit(3)
        sys.stdin.read()  # hangs, but not beyond the builder's life
        sys.exit()
    files = {name: f"{name} of {job.id}".encode() for name in (LIBRARY_FILE, CUBIN_FILE)}
    artifact = Artifact(
        **msgspec.structs.asdict(job.variant),
        id=job.id,
        name=job.label,
        resources=Resources(128, 100_000, 0),
        toolchain=job.toolchain,
        digests={name: sha256(data) for name, data in files.items()},
    )
    return Outcome({META_FILE: msgspec.json.encode(artifact)} | files)


for line in sys.stdin:
    print(msgspec.json.encode(answer(msgspec.json.decode(line, type=Job))).decode(), flush=True)
