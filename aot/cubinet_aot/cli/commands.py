"""The command's arguments. Exit status: 0 done, 1 failed, 2 bad usage or manifest."""

import re
import sys
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import cubinet
from cubinet.format.bundle import Bundle, Catalog
from cubinet.format.view import View
from cubinet.ops.gemm.problem import MAX_EXTENT
from cubinet.selection.device import Device
from cubinet_aot.build import builder, store
from cubinet_aot.build.plan import Shard
from cubinet_aot.cli import output
from cubinet_aot.errors import ManifestError
from cubinet_aot.manifest import custom, workload
from cubinet_aot.manifest.file import at_key
from cubinet_aot.manifest.values import KEYS
from cubinet_aot.models import config as models
from cubinet_aot.models import manifest as model_manifest
from cubinet_aot.verify import coverage

app = typer.Typer(
    help="Build GPU kernels ahead of time, and inspect the bundles that hold them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Folder = Annotated[Path, Argument(metavar="BUNDLE", help="A bundle's directory.")]
Only = Annotated[list[str] | None, Option(metavar="GLOB", help="Keep entries or variants whose name matches.")]


class Layout(StrEnum):
    row = "row"
    column = "column"


class Layers(StrEnum):
    fused = "fused"
    separate = "separate"
    both = "both"


@app.command()
def init(
    config: Annotated[Path, Argument(metavar="CONFIG", help="A Hugging Face model's config.json, or its folder.")],
    file: Annotated[Path, Option("-o", "--output", help="The manifest to write.")] = Path("kernels.toml"),
    tp: Annotated[int, Option(min=1, help="GPUs that share each layer by tensor parallelism.")] = 1,
    arch: Annotated[list[str] | None, Option(help="A device to build for. Default: sm_90.")] = None,
    dtype: Annotated[str | None, Option(help="Default: the config's, or else bfloat16.")] = None,
    layers: Annotated[
        Layers, Option(help="Fused as in serving engines, or separate as in transformers.")
    ] = Layers.both,
    max_m: Annotated[int, Option(min=1, max=MAX_EXTENT, help="The most tokens in one step.")] = 8192,
    force: Annotated[bool, Option("--force", help="Replace the manifest if it exists.")] = False,
    json: Json = False,
) -> None:
    """Write a manifest for a model's linear layers."""
    model = models.read(config, tp, dtype)
    wanted = {"fused": model.fused, "separate": model.separate, "both": model.fused + model.separate}[layers]
    text = model_manifest.text(model.title, [case._replace(m=max_m) for case in wanted], arch or ["sm_90"])
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with file.open("w" if force else "x", encoding="utf-8") as stream:
            stream.write(text)
    except FileExistsError:
        raise cubinet.ArgumentError(f"{file} exists; name another with -o, or replace it with --force") from None
    count = len(workload.layers([file]))
    output.report({"file": str(file), "layers": count}, f"{file}: {count} layers of {model.title}", json)


def _shard(text: str) -> Shard:
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)) or not 1 <= int(match[1]) <= int(match[2]):
        raise cubinet.ArgumentError(f"--shard {text!r} is not I/N with I from 1 to N, such as 1/4")
    return Shard(int(match[1]), int(match[2]))


@app.command()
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
    text = f"{cache}, shard {shard}" if shard else str(bundle)
    text += f": {report.variants} variants, {report.compiled} compiled, {report.cached} cached"
    text += f", {report.pruned} pruned" * prune + f", {report.dropped} unsupported combinations dropped" * bool(
        report.dropped
    )
    output.report(report._asdict(), "\n".join([*report.stale, text]), json)


@app.command()
def tune(
    bundle: Folder,
    manifests: Annotated[list[Path], Argument(metavar="MANIFEST...", help="With the [[workload]] entries to time.")],
    folder: Annotated[Path | None, Option("-o", "--output", help="Default: tuning/ beside the first manifest.")] = None,
    only: Annotated[list[str] | None, Option(metavar="GLOB", help="Keep workloads whose name matches.")] = None,
    again: Annotated[bool, Option("--again", help="Also time what the tuning file already has.")] = False,
    json: Json = False,
) -> None:
    """Time a bundle's artifacts on this machine's GPU, and write the winners to a tuning file."""
    cases: list[workload.Case | custom.CustomCase] = [*workload.cases(manifests)]
    cases += [case for kernel in custom.kernels(manifests) for case in kernel.cases]
    cases = [case for case in cases if not only or any(fnmatchcase(case.name, glob) for glob in only)]
    if not cases:
        raise ManifestError(f"{manifests[0]}: has no [[workload]] entry" + " that matches --only" * bool(only))
    from cubinet_aot.tune.tuner import tune

    with output.progress("tuning") as progress:
        path, timed = tune(cubinet.load(bundle), cases, folder or manifests[0].parent / "tuning", again, progress)
    output.report(
        {"file": str(path), "cases": len(cases), "timed": timed}, f"{path}: timed {timed} of {len(cases)} cases", json
    )


@app.command("list")
def list_artifacts(bundle: Folder, only: Only = None, json: Json = False) -> None:
    """List a bundle's artifacts."""
    found = [each for each in cubinet.load(bundle).find() if not only or _matches(each, only)]
    rows = [(each.id, each.resources.registers, each.resources.shared_memory, each.name) for each in found]
    output.report(found, output.table([("id", "registers", "shared", "name"), *rows]), json)


def _matches(artifact: cubinet.Artifact, patterns: list[str]) -> bool:
    names = (artifact.name, *artifact.name.rsplit("/", 1))
    return any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns)


@app.command()
def show(
    bundle: Folder, artifact: Annotated[str, Argument(help="A name, an id, or the start of one.")], json: Json = False
) -> None:
    """Print one artifact's metadata."""
    found = [each for each in cubinet.load(bundle).find() if each.id.startswith(artifact) or _matches(each, [artifact])]
    if len(found) != 1:
        raise cubinet.ArgumentError(f"{artifact!r} matches {len(found)} artifacts; `cubinet list` shows their ids")
    output.report(found[0], output.as_json(found[0]), json)


@app.command()
def verify(
    bundle: Folder,
    run: Annotated[
        bool, Option("--run", help="Also run each artifact that this GPU can, against a reference.")
    ] = False,
    json: Json = False,
) -> None:
    """Check every file of a bundle against its index."""
    from cubinet_aot.verify.files import faults

    catalog = Catalog([Bundle(bundle)])
    artifacts = list(catalog.artifacts())
    found = [fault for artifact in artifacts for fault in faults(catalog, artifact)]
    ran = 0
    if run and not found:
        from cubinet_aot.verify.qualify import qualify_all

        with output.progress("running") as progress:
            ran, found = qualify_all(cubinet.load(bundle), progress)
    summary = f"{bundle}: {len(artifacts)} artifacts, {f'{ran} run on this GPU, ' * run}{len(found)} faults"
    output.report({"artifacts": len(artifacts), "run": ran, "faults": found}, "\n".join([*found, summary]), json)
    raise typer.Exit(1 if found else 0)


@app.command()
def check(
    bundle: Folder,
    manifests: Annotated[list[Path], Argument(metavar="MANIFEST...", help="With the [[workload]] entries to serve.")],
    arch: Annotated[list[str] | None, Option(help="A device to serve on. Default: sm_90.")] = None,
    json: Json = False,
) -> None:
    """Prove, without a GPU, that a bundle serves every M of each workload. Exits 1 if it has gaps."""
    devices = dict.fromkeys(map(Device.typical, arch or ["sm_90"]))
    if not (layers := workload.layers(manifests)):
        raise ManifestError(f"{manifests[0]}: has no [[workload]] entry, so there is nothing to check")
    gaps = coverage.gaps(Catalog([Bundle(bundle)]), layers, devices)
    names = ", ".join(f"sm_{device.capability}" for device in devices)
    summary = f"{bundle}: {len(layers)} layers checked at every M on {names}, {len(gaps)} gaps"
    output.report({"layers": len(layers), "gaps": gaps}, "\n\n".join([*map(str, gaps), summary]), json)
    raise typer.Exit(1 if gaps else 0)


@app.command()
def pack(
    bundle: Folder,
    name: Annotated[str, Option(help="The wheel's name, which cubinet.load(package=NAME) takes.")],
    version: Annotated[str, Option(help="The wheel's version.")] = "0.1.0",
    arch: Annotated[list[str] | None, Option(help="Keep only what runs on this device. Default: everything.")] = None,
    folder: Annotated[Path, Option("-o", "--output", help="The folder to write the wheel to.")] = Path("dist"),
    json: Json = False,
) -> None:
    """Verify a bundle, and make a wheel of it."""
    from cubinet_aot.pack.packer import pack

    report = pack(bundle, name, version, arch or (), folder)
    text = f"{report.wheel}: {report.artifacts} artifacts; the index has SHA-256 {report.digest}"
    output.report(report._asdict(), text, json)


@app.command()
def explain(
    bundle: Folder,
    m: Annotated[int, Argument(min=0)],
    n: Annotated[int, Argument(min=0)],
    k: Annotated[int, Argument(min=0)],
    batch: Annotated[int | None, Option(min=0)] = None,
    dtype: str = "bfloat16",
    out_dtype: str | None = None,
    a_layout: Layout = Layout.row,
    b_layout: Layout = Layout.column,
    out_layout: Layout = Layout.row,
    arch: Annotated[str, Option(help="The device.")] = "sm_90",
    json: Json = False,
) -> None:
    """Say which artifact serves an M × N × K GEMM, and why. Exits 1 if none does."""
    with at_key("explain", "dtype"):
        dtype = KEYS["gemm"]["dtype"](dtype)
        out_dtype = KEYS["gemm"]["out_dtype"](out_dtype) if out_dtype else cubinet.format.dtypes.product_dtype(dtype)

    def matrix(rows: int, columns: int, layout: Layout, dtype: Any) -> View:
        shape, strides = ((batch, rows, columns), (rows * columns, *((columns, 1) if layout == "row" else (1, rows))))
        return View.of(shape[batch is None :], strides[batch is None :], dtype)  # type: ignore[arg-type]

    kernels = cubinet.load(bundle)
    call = "gemm", matrix(m, k, a_layout, dtype), matrix(k, n, b_layout, dtype)
    options: dict[str, Any] = {"out": matrix(m, n, out_layout, out_dtype), "arch": arch}
    text, found = kernels.explain(*call, **options), kernels.find(*call, **options)
    output.report({"artifacts": [each.id for each in found], "explanation": text}, text, json)
    raise typer.Exit(0 if found or 0 in (batch, m, n) else 1)


@app.command()
def clean(
    bundle: Annotated[Path | None, Argument(metavar="[BUNDLE]")] = None,
    cache: Annotated[Path | None, Option(help="Also remove from this cache all that BUNDLE does not list.")] = None,
    json: Json = False,
) -> None:
    """Delete the artifacts that a bundle's index no longer lists. Without BUNDLE, empty the cache."""
    if bundle is None and cache is None:
        raise cubinet.ArgumentError("name a bundle, a --cache, or both")
    removed, keep = 0, set[str]()
    if bundle:
        Bundle(bundle)
        with store.locked(bundle, exclusive=True):
            keep = {each.id for each in cubinet.load(bundle).find()}
            removed += store.remove_all_but(bundle, keep)
    if cache and cache.is_dir():
        if (cache / cubinet.format.schema.INDEX_FILE).exists():
            raise cubinet.ArgumentError(f"{cache} is a bundle, not a cache")
        with store.locked(cache, exclusive=True):
            removed += store.remove_all_but(cache, keep)
    output.report({"removed": removed}, f"removed {removed} artifacts", json)


def run() -> None:
    try:
        app(prog_name="cubinet")
    except (cubinet.Error, OSError) as error:
        print(f"error: {output.printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ManifestError | cubinet.ArgumentError) else 1)
