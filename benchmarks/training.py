"""A forward and backward pass of `samedraw.training.logprobs` on a GPU, beside transformers', in bf16.

python -m benchmarks.training [SHAPE:LAYERS:SEQUENCESxTOKENS[:LORA_RANK] ...]

Both take the same random model and sequences of one length, so transformers pads nothing. Memory is the peak of all
that torch allocated, weights and gradients included.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from benchmarks.shapes import SHAPES
from samedraw.training import logprobs

CASES = ["llama-3.2-1b:16:8x1024", "qwen3-8b:12:2x4096", "qwen3-30b-a3b:8:8x1024", "llama-3.2-1b:16:4x256"]
CASES += [f"{case}:16" for case in CASES if case.startswith("llama")]
TEMPERATURE = 0.7
ROUNDS = 3  # in turn, since a small pass runs at the pace of the host, which varies


def ours(model: Any, ids: Tensor) -> Tensor:
    return torch.cat(logprobs(model, ids, TEMPERATURE, vocab_size=model.config.vocab_size))


def theirs(model: Any, ids: Tensor) -> Tensor:
    ids = ids.cuda()
    logits = model(ids[:, :-1], use_cache=False).logits / TEMPERATURE
    return -functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none")


def measure(score: Callable[[Any, Tensor], Tensor], model: Any, ids: Tensor, repeats: int = 3) -> tuple[float, int]:
    """The median seconds and the peak bytes, after a pass to warm up."""
    seconds = []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(1 + repeats):
        model.zero_grad()
        torch.cuda.synchronize()
        started = time.perf_counter()
        score(model, ids).mean().backward()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:]), torch.cuda.max_memory_allocated()


def build(case: str) -> tuple[Any, Tensor]:
    shape, layers, batch, *rank = case.split(":")
    config = transformers.AutoConfig.for_model(**SHAPES[shape] | {"num_hidden_layers": int(layers)})
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=int(*rank), target_modules="all-linear"))
    return model, torch.randint(config.vocab_size, [*map(int, batch.split("x"))])


def compare(case: str) -> str:
    model, ids = build(case)
    rounds = [[measure(score, model, ids) for score in (ours, theirs)] for _ in range(ROUNDS)]
    (our_time, our_peak), (their_time, their_peak) = np.median(rounds, axis=0)
    return (
        f"{case}: {1e3 * our_time:.0f} ms against {1e3 * their_time:.0f} ({our_time / their_time:.2f}x), "
        f"{our_peak / 2**30:.1f} GiB against {their_peak / 2**30:.1f} ({our_peak / their_peak:.2f}x)"
    )


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with transformers", transformers.__version__)
    for case in sys.argv[1:] or CASES:
        print(compare(case), flush=True)
