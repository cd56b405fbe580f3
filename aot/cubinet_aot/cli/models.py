"""The command that starts from a model: `init`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import cubinet
from cubinet.ops.gemm.problem import MAX_EXTENT
from cubinet_aot.cli import output
from cubinet_aot.cli.options import Json
from cubinet_aot.disk import write_file
from cubinet_aot.manifest import workload
from cubinet_aot.models import config as models
from cubinet_aot.models import manifest as model_manifest


class Layers(StrEnum):
    fused = "fused"
    separate = "separate"
    both = "both"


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
    notes = [f"left out: {part}" for part in model.left_out]
    text = model_manifest.text(model.title, [case._replace(m=max_m) for case in wanted], arch or ["sm_90"], notes)
    if file.exists():
        if file.samefile(models.config_file(config)):
            raise cubinet.ArgumentError(f"{file} is the model's config; name another file with -o")
        if not force:
            raise cubinet.ArgumentError(f"{file} exists; name another with -o, or replace it with --force")
    write_file(file.resolve(), text.encode())
    count = len(workload.layers([file]))
    summary = f"{file}: {count} layers of {model.title}"
    output.report({"file": str(file), "layers": count, "left_out": model.left_out}, "\n".join([*notes, summary]), json)
