"""A compile worker: answers each job on standard input with an outcome, one JSON line each."""

import os
import re
import sys
import traceback

import msgspec

from cubinet_aot.build import libraries
from cubinet_aot.build.identity import artifact_id
from cubinet_aot.build.job import Job, Outcome
from cubinet_aot.errors import BuildError

_COLOUR = re.compile(r"\x1b\[\d+m")


def _run(job: Job) -> dict[str, bytes]:
    # These import the compiler, which must wait until `main` has hidden torch.
    from cubinet_aot.build.compiler import compile_job
    from cubinet_aot.build.confinement import confined

    # A worker starts later than its build, or on another machine, and must not file other code under this id.
    if artifact_id(job.variant, job.toolchain, job.user_code) != job.id:
        raise BuildError("Cubinet's source changed during the build, or this worker has another version of it")
    if job.user_code is None:
        return compile_job(job)
    found = libraries.used_by(job.user_code.files)
    if differing := {name for name, _ in found.digests.items() ^ job.user_code.libraries.items()}:
        raise BuildError(f"the kernel imports what this worker has another version of: {', '.join(sorted(differing))}")
    with confined(job.user_code.files, found.places):
        return compile_job(job)


def main() -> None:
    # Whatever the compiler prints must stay out of the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # tvm_ffi would spend seconds importing a torch that compiling has no use for.
    sys.modules["torch"] = None  # type: ignore[assignment]

    for line in sys.stdin.buffer:
        try:
            outcome = Outcome(_run(msgspec.json.decode(line, type=Job)))
        except (BuildError, OSError) as error:
            outcome = Outcome(error=str(error))
        except Exception:
            outcome = Outcome(error=_COLOUR.sub("", traceback.format_exc(limit=-4, chain=False)))
        answers.write(msgspec.json.encode(outcome) + b"\n")
        answers.flush()


if __name__ == "__main__":
    main()
