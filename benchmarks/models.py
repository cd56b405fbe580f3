"""transformers' Llama and GPT-2 with random weights: accuracy, time to a first token, and time for a decode step."""

import copy
import json
import os
import subprocess
import sys
import time

import torch
import transformers

import cubinet
from cubinet_aot.tune.timing import time_interleaved

PROMPT, CONTEXT = 128, 256


def build(name: str) -> torch.nn.Module:
    """Llama has the layer sizes and vocabulary of Llama 3 8B, and four of its layers."""
    torch.manual_seed(0)
    if name == "gpt2":
        kind, config = transformers.GPT2LMHeadModel, transformers.GPT2Config()
    else:
        sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256, "num_hidden_layers": 4}
        kind, config = transformers.LlamaForCausalLM, transformers.LlamaConfig(**sizes)
    with torch.device("cuda"):
        return kind(config).bfloat16().eval()


def tokens(batch: int) -> torch.Tensor:
    return torch.randint(50_000, (batch, PROMPT + 1), device="cuda", generator=torch.Generator("cuda").manual_seed(0))


class Decoder:
    """A filled static cache, and one step that can be repeated on it."""

    def __init__(self, model: torch.nn.Module, batch: int) -> None:
        ids, self.model = tokens(batch), model
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=CONTEXT)
        self.prefill = model(ids[:, :PROMPT], past_key_values=self.cache, use_cache=True).logits
        self.token, self.position = ids[:, PROMPT:].clone(), torch.full((1, 1), PROMPT, device="cuda")
        self.mask = (torch.arange(CONTEXT, device="cuda") <= PROMPT).expand(batch, 1, 1, CONTEXT)

    def step(self, _: int = 0) -> torch.Tensor:
        for layer in self.cache.layers:
            if isinstance(length := getattr(layer, "cumulative_length", None), torch.Tensor):
                length.fill_(PROMPT)
        inputs = {"position_ids": self.position, "attention_mask": self.mask, "past_key_values": self.cache}
        return self.model(self.token, use_cache=True, **inputs).logits

    def captured_step(self) -> torch.Tensor:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = self.step()
        graph.replay()
        return logits.clone()


def errors(model: torch.nn.Module, exact: Decoder) -> dict[str, float]:
    """Relative to a float32 run."""
    decoder = Decoder(model, 2)
    found = {"prefill": decoder.prefill, "step": decoder.step(), "captured step": decoder.captured_step()}
    expected = {"prefill": exact.prefill} | dict.fromkeys(("step", "captured step"), exact.step())
    return {name: ((found[name] - expected[name]).norm() / expected[name].norm()).item() for name in found}


def linear_layers_alone(model: torch.nn.Module, batch: int):
    calls, layers = [], [each for each in model.modules() if type(each).__name__ in ("Linear", "Conv1D")]
    decoder = Decoder(model, batch)
    hooks = [layer.register_forward_pre_hook(lambda *call: calls.append(call)) for layer in layers]
    decoder.step()
    for hook in hooks:
        hook.remove()
    return lambda _: [layer(*inputs) for layer, inputs in calls]


@torch.no_grad()
def first_token(name: str, how: str, bundle: str) -> float:
    """Milliseconds from a model whose weights are on the GPU. Call it once, in a new process."""
    model, ids = build(name), tokens(1)
    torch.cuda.synchronize()
    start = time.perf_counter()
    if how == "cubinet":
        cubinet.accelerate(model, cubinet.load(bundle))
    model = torch.compile(model) if how == "compiled" else model
    model(ids, logits_to_keep=1).logits.argmax().item()
    return round((time.perf_counter() - start) * 1000)


def steps(name: str, bundle: str, compiles: bool) -> dict[str, float]:
    stock = build(name)
    ours, times = copy.deepcopy(stock), {}
    cubinet.accelerate(ours, cubinet.load(bundle))
    for batch in (1, 16):
        contenders = {"torch": Decoder(stock, batch).step, "cubinet": Decoder(ours, batch).step}
        contenders |= {
            "torch GEMMs": linear_layers_alone(stock, batch),
            "cubinet GEMMs": linear_layers_alone(ours, batch),
        }
        for key, model in {"compiled": stock, "cubinet compiled": ours}.items() if compiles and batch == 1 else ():
            decoder = Decoder(model, batch)
            decoder.model = torch.compile(model)
            contenders[key] = decoder.step
        measured = time_interleaved([*contenders.values()], 2, 7)
        times |= {f"batch {batch}, {key}": round(each, 1) for key, each in zip(contenders, measured, strict=True)}
    return times


if __name__ == "__main__":
    from benchmarks.report import Report

    report = Report("models", __doc__)
    for name in ("llama", "gpt2"):
        report.summary[f"{name}, µs for a captured step"] = steps(name, report.bundles[0], report.compiles)
        report.write()
        for how in ["torch", "cubinet"] + ["compiled"] * report.compiles:
            code = "import sys; from benchmarks.models import first_token; print(first_token(*sys.argv[1:]))"
            cold = os.environ | {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"}
            done = subprocess.run(
                [sys.executable, "-c", code, name, how, report.bundles[0]], env=cold, stdout=subprocess.PIPE, check=True
            )
            report.summary[f"{name}, ms to the first token, {how}"] = float(done.stdout.split()[-1])
            report.write()
    print(json.dumps(report.summary, indent=1, ensure_ascii=False))
