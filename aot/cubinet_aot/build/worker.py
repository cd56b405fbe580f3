"""A compile worker: answers each job on standard input with an outcome, one JSON line each."""

import os
import re
import sys
import traceback

import msgspec

from cubinet_aot.build.identity import artifact_id
from cubinet_aot.build.job import Job, Outcome
from cubinet_aot.errors import BuildError


def main() -> None:
    # Whatever the compiler prints must stay out of the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # tvm_ffi would spend seconds importing a torch that compiling has no use for.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from cubinet_aot.build.compiler import compile_job

    for line in sys.stdin.buffer:
        try:
            job = msgspec.json.decode(line, type=Job)
            # A worker starts later than its build, or on another machine, and must not file other code under this id.
            if artifact_id(job.variant, job.toolchain) != job.id:
                raise BuildError("Cubinet's source changed during the build, or this worker has another version of it")
            outcome = Outcome(compile_job(job))
        except (BuildError, OSError) as error:
            outcome = Outcome(error=str(error))
        except Exception:
            outcome = Outcome(error=re.sub(r"\x1b\[\d+m", "", traceback.format_exc(limit=-4, chain=False)))
        answers.write(msgspec.json.encode(outcome) + b"\n")
        answers.flush()


if __name__ == "__main__":
    main()
