"""The `cubinet` command."""

import sys


def main() -> None:
    # Names and units need not be ASCII, whatever the locale.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        from cubinet_aot.cli.commands import run

        run()
    except ModuleNotFoundError as error:
        extra = "torch" if error.name == "torch" else "cli"
        sys.exit(f"error: this command needs {error.name}; install cubinet[{extra}]")


if __name__ == "__main__":
    main()
