"""How far float12 weights move a model's logits, beside bfloat16 arithmetic and FP8 weights. Needs no GPU.

The reference is the checkpoint's bfloat16 weights in float32 arithmetic. As in `accelerate`, a tied head is not packed.
"""

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import cubinet

SEQUENCES, TOKENS = 4, 512
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def as_float12(weight: Tensor) -> Tensor:
    return cubinet.pack_weight(weight.bfloat16(), "float12").unpack()


def as_fp8(weight: Tensor) -> Tensor:
    """Rounded to nearest, with a scale for each row."""
    scales = weight.float().abs().amax(1, keepdim=True).clamp(min=torch.finfo().tiny) / _FP8_MAX
    return cubinet.pack_weight((weight / scales).to(torch.float8_e4m3fn), "float8_e4m3fn", scales=scales).unpack()


class Setting(NamedTuple):
    weights: str
    rounding: Callable[[Tensor], Tensor]
    arithmetic: torch.dtype


class Run(NamedTuple):
    logits: Tensor
    changed: float  # the share of the linear layers' weights


REFERENCE = Setting("bfloat16", Tensor.clone, torch.float32)
SETTINGS = [
    Setting("float12", as_float12, torch.float32),
    Setting("bfloat16", Tensor.clone, torch.bfloat16),
    Setting("float12", as_float12, torch.bfloat16),
    Setting("FP8", as_fp8, torch.float32),
]


def run(name: str, setting: Setting, tokens: Tensor) -> Run:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=setting.arithmetic)
    embedding, changed, total = model.get_input_embeddings().weight, 0, 0
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer.weight is not embedding:
            rounded = setting.rounding(layer.weight)
            changed, total = changed + int((rounded != layer.weight).sum()), total + rounded.numel()
            layer.weight.copy_(rounded)
    return Run(torch.cat([model(sequence[None]).logits[0].float() for sequence in tokens]), changed / total)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.weight_error", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    text = "\n".join(topics[topic] for topic in sorted(topics))[: 16 * SEQUENCES * TOKENS]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text).input_ids[: SEQUENCES * TOKENS]).view(SEQUENCES, -1)

    reference = run(name, REFERENCE, tokens).logits
    print(f"{name}: {tokens.numel()} tokens, whose logits have an RMS of {reference.square().mean().sqrt():.3g}\n")
    print("| weights | arithmetic | weights changed | RMS error | largest error | top token changed |")
    print("|---" * 6 + "|")
    for setting in SETTINGS:
        logits, changed = run(name, setting, tokens)
        flips, error = int((logits.argmax(1) != reference.argmax(1)).sum()), logits.sub_(reference)
        cells = [setting.weights, str(setting.arithmetic).removeprefix("torch."), f"{100 * changed:.3g}%"]
        cells += [f"{error.square().mean().sqrt():.2g}", f"{error.abs().max():.2g}", str(flips)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
