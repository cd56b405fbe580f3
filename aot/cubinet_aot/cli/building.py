"""The commands that write artifacts: `build`, `pack` and `clean`."""

import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import cubinet
from cubinet_aot.build import builder, cleaner
from cubinet_aot.build.plan import Shard
from cubinet_aot.cli import output
from cubinet_aot.cli.options import Folder, Json, Only


def _shard(text: str) -> Shard:
    if match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text):
        shard = Shard(*map(int, match.groups()))
        if 1 <= shard.number <= shard.total:
            return shard
    raise cubinet.ArgumentError(f"--shard {text!r} is not I/N with I from 1 to N, such as 1/4")


def build(
    manifests: Annotated[list[Path], Argument(metavar="MANIFEST...")],
    bundle: Annotated[Path, Option("-o", "--output", help="The bundle to write.")] = Path("artifacts"),
    cache: Annotated[Path, Option(help="Where compiled variants are kept between builds.")] = builder.DEFAULT_CACHE,
    jobs: Annotated[int | None, Option("-j", "--jobs", min=1, help="Workers. Default: one for each core.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Compile on this Dask cluster.")] = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Compile share I of N into the cache, and write no bundle.")
    ] = None,
    only: Only = None,
    prune: Annotated[bool, Option("--prune", help="Keep only tuned winners, and what other calls need.")] = False,
    cuda: Annotated[int | None, Option(min=12, max=13, help="Fail unless this CUDA major version compiles.")] = None,
    timeout: Annotated[float, Option(min=0.001, max=1e6, help="Seconds for one variant.")] = builder.DEFAULT_TIMEOUT,
    json: Json = False,
) -> None:
    """Compile manifests into a bundle."""
    if scheduler == "":
        raise cubinet.ArgumentError("--scheduler needs an address, such as tcp://127.0.0.1:8786")
    if scheduler and jobs:
        raise cubinet.ArgumentError("-j counts local workers, so it cannot go with --scheduler")
    try:
        with output.progress("compiling") as progress:
            report = builder.build(
                manifests,
                bundle,
                cache=cache,
                workers=jobs,
                scheduler=scheduler,
                shard=None if shard is None else _shard(shard),
                only=only or (),
                prune=prune,
                cuda=cuda,
                timeout=timeout,
                progress=progress,
            )
    except KeyboardInterrupt:
        print(output.printable(f"interrupted; what was compiled is kept in {cache}"), file=sys.stderr)
        raise
    counts = [f"{report.variants} variants", f"{report.compiled} compiled", f"{report.cached} cached"]
    if prune:
        counts.append(f"{report.pruned} pruned")
    if report.dropped:
        counts.append(f"{report.dropped} unsupported combinations dropped")
    target = f"{cache}, shard {shard}" if shard else bundle
    output.report(report._asdict(), "\n".join([*report.stale, f"{target}: {', '.join(counts)}"]), json)


def pack(
    bundle: Folder,
    name: Annotated[str, Option(help="The wheel's name, which cubinet.load(package=NAME) takes.")],
    version: Annotated[str, Option(help="The wheel's version.")] = "0.1.0",
    arch: Annotated[list[str] | None, Option(help="Keep only what runs on this device. Default: everything.")] = None,
    folder: Annotated[Path, Option("-o", "--output", help="The folder to write the wheel to.")] = Path("dist"),
    force: Annotated[bool, Option("--force", help="Replace a wheel of this version with other contents.")] = False,
    json: Json = False,
) -> None:
    """Verify a bundle, and make a wheel of it."""
    from cubinet_aot.pack.packer import pack  # the ELF reader is slow to import

    report = pack(bundle, name, version, arch or (), folder, force=force)
    text = f"{report.wheel}: {report.artifacts} artifacts; the index has SHA-256 {report.digest}"
    output.report(report._asdict(), text, json)


def clean(
    bundle: Annotated[Path | None, Argument(metavar="[BUNDLE]")] = None,
    cache: Annotated[Path | None, Option(help="Also remove from this cache all that BUNDLE does not list.")] = None,
    json: Json = False,
) -> None:
    """Delete the artifacts that a bundle's index no longer lists. Without BUNDLE, empty the cache."""
    if bundle is None and cache is None:
        raise cubinet.ArgumentError("name a bundle, a --cache, or both")
    report = cleaner.clean(bundle, cache)
    data = {"removed": report.removed}
    text = f"removed {report.removed} artifacts"
    if report.in_use:
        data["in_use"] = report.in_use
        text += f"; kept {report.in_use} for a running process that has an earlier index open"
    output.report(data, text, json)
