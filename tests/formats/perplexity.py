"""What rounding costs a real model, on the CPU and any GPU: python -m tests.formats.perplexity MODEL

Only a GPU with FP8 tensor cores rounds activations. The text changes with the version of Python.
"""

import sys

import torch
from transformers import AutoTokenizer

from tests.formats.compare_with_makers import TEXT
from tests.workers.harness import request, run, small_engine

TOKENS = 2048
KV, WEIGHTS = {"kv_cache_dtype": "fp8"}, {"quantization": "fp8"}
CASES = {"bf16": {}, "FP8 KV": KV, "FP8": WEIGHTS, "both": KV | WEIGHTS}


def prompt_logprobs(model, ids, **settings):
    engine = small_engine(model, max_model_len=2 * TOKENS, enforce_eager=True, cpu_threads=2, **settings)
    return torch.tensor(run(engine, [request(prompt=ids, max_tokens=0, prompt_logprobs=True)])[0].prompt_logprobs)


if __name__ == "__main__":
    source = sys.argv[1]
    tokens = AutoTokenizer.from_pretrained(source)(TEXT).input_ids[:TOKENS]
    for device in ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]:
        results = {label: prompt_logprobs(source, tokens, device=device, **case) for label, case in CASES.items()}
        for label, logprobs in results.items():
            moved = (logprobs - results["bf16"]).abs().mean()
            print(f"{device}, {label}: perplexity {(-logprobs.mean()).exp():.3f}, logprobs move by {moved:.3f}")
