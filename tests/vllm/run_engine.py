"""`python -m tests.vllm.run_engine JOB RESULT` starts a whole engine on the GPU, and writes down what it says."""

import json
import random
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.compilation.counter import compilation_counter
from vllm.lora.request import LoRARequest

from tests.vllm.support import form_in, loader_of, operations

LENGTHS = (2, 7, 33, 130, 257)
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, detokenize=False, logprobs=20, prompt_logprobs=5)


class Probe:
    """vLLM mixes it into the worker, wherever that runs."""

    def describe(self):
        model = self.get_model()
        return {
            "taken": sum(loader_of(layer) is not None for layer in model.modules()),
            "packed": [form.packing.format for layer in model.modules() if (form := form_in(layer))],
            "weight_bytes": sum(weight.nbytes for weight in model.parameters()),
            "operations": sorted(operations(model)),
            "compiled_graphs": compilation_counter.num_compiled_artifacts_saved,
            "cuda_graphs": compilation_counter.num_cudagraph_captured,
        }


def answers(engine, prompts, **options):
    """For each prompt: all its tokens, and after each token the log-probabilities of the likeliest next ones."""
    outputs = engine.generate([{"prompt_token_ids": each} for each in prompts], GREEDY, use_tqdm=False, **options)
    found = []
    for prompt, output in zip(prompts, outputs, strict=True):
        (completion,) = output.outputs
        positions = [*output.prompt_logprobs[1:], *completion.logprobs]
        likeliest = [sorted((token, entry.logprob) for token, entry in each.items()) for each in positions]
        found.append({"prompt": len(prompt), "tokens": [*prompt, *completion.token_ids], "likeliest": likeliest})
    return found


def run(model, arguments, *, alone=False, adapter=None, reload=None):
    engine = LLM(
        model,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=512,
        max_num_batched_tokens=512,
        max_num_seqs=8,
        kv_cache_memory_bytes=2**26,
        gpu_memory_utilization=0.02,
        compilation_config={"cudagraph_capture_sizes": [1, 8]},
        worker_extension_cls="tests.vllm.run_engine.Probe",
        **arguments,
    )
    generator = random.Random(0)
    prompts = [generator.choices(range(1000), k=length) for length in LENGTHS]
    result = {"together": answers(engine, prompts)}
    if alone:
        result["alone"] = [answers(engine, [prompt])[0] for prompt in prompts]
    if adapter:
        result["adapted"] = answers(engine, prompts, lora_request=LoRARequest("adapter", 1, adapter))
    if reload:
        engine.collective_rpc("reload_weights", kwargs={"weights_path": reload})
        result["reloaded"] = answers(engine, prompts)
    (description,) = engine.collective_rpc("describe")
    return result | description


if __name__ == "__main__":
    job, destination = sys.argv[1:]
    Path(destination).write_text(json.dumps(run(**json.loads(job))))
