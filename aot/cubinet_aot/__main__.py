"""The `cubinet` command."""

import sys


def main() -> None:
    try:
        from cubinet_aot.cli import run
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: the cubinet command needs {error.name}; install cubinet[cli], or cubinet[build] to compile"
        )
    run()


if __name__ == "__main__":
    main()
