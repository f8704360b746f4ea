"""Qwen3.5's shapes on a GPU with dummy weights: one recurrent layer's kernels, and whole engines.

python -m benchmarks.gpu_hybrid [kernels | 27b | 27b-fp8 | 35b-fp8]...
"""

import gc
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.gpu_limits import Limits, graph_seconds
from benchmarks.replay import Replay, every
from benchmarks.shapes import SHAPES, write_shape
from benchmarks.workload import random_requests, run
from samedraw.kernels.gpu import recurrent
from samedraw.kernels.recurrent_types import CONV_TAPS, DeltaWeights, Records
from samedraw.workers.config import EngineConfig
from samedraw.workers.engine import Engine
from samedraw.workers.models.families import parse_architecture
from samedraw.workers.startup import start_engine

MODEL = parse_architecture(SHAPES["qwen3.5-27b"])
STATES = [layer.mixer.shape for layer in MODEL.layers if not layer.mixer.cached_numbers]
STATE_BYTES = sum(4 * shape.value_heads * shape.head_size**2 for shape in STATES)
STREAMS, PROMPT, TOKENS, LONG_PROMPT = 64, 128, 96, 8192
DRAFTS, TOKENS_A_ROUND = 3, 3.0


def layer_seconds(streams: int, rows: int, start: int) -> float:
    """Each stream starts one position later, so that they replay different numbers of rows."""
    shape, words, slots = STATES[0], 8192, streams + 1
    sizes = (CONV_TAPS, shape.conv_heads * shape.head_size), shape.value_heads, shape.value_heads, shape.head_size
    weights = DeltaWeights(shape, *map(torch.rand, sizes), eps=1e-6)
    pages = shape.record_lines(2) * shape.head_size // (2 * words) + 1
    records = Records(torch.zeros(2, slots * pages, words), torch.arange(slots * pages).view(slots, -1).int(), 0)
    owners, starts = torch.arange(1, slots).int(), start + torch.arange(-1, streams).int()
    lengths = starts + (1 if start else rows)
    recurrent.begin_pass(owners, starts[1:] - 1, starts, lengths, records, shape.head_size)  # the step before
    positions = (starts[1:, None] + torch.arange(rows)).flatten().int()
    runs = recurrent.begin_pass(owners.repeat_interleave(rows), positions, lengths, lengths, records, shape.head_size)
    inputs = torch.randn(len(positions), shape.inputs).bfloat16()
    return graph_seconds(lambda: [recurrent.gated_delta(inputs, weights, records, runs) for _ in range(10)]) / 10


def kernels() -> None:
    for streams, rows, start in [(1, 1, 40), (1, 4, 40), (64, 1, 40), (64, 4, 40), (1, 2048, 0)]:
        with torch.device("cuda"):
            print(f"a layer, {streams} x {rows} rows: {layer_seconds(streams, rows, start) * 1e6:.1f} µs")


def start(shape: str, **settings: object) -> Engine:
    gc.collect()
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        model = write_shape(shape, Path(folder))
        engine = start_engine(EngineConfig(model, load_format="dummy", max_model_len=2 * LONG_PROMPT, **settings))
    print(f"{shape} {settings}: ready in {time.perf_counter() - started:.0f} s, {engine.stats().total_pages} pages")
    return engine


def first_token(engine: Engine) -> None:
    seconds = min(run(engine, random_requests(engine, 1, LONG_PROMPT, 1)).prefill_seconds for _ in range(2))
    print(f"first token at {LONG_PROMPT}: {seconds * 1e3:.0f} ms")


def plain() -> None:
    limits = Limits.measure()
    engine = start("qwen3.5-27b", drafter="none", max_num_seqs=STREAMS, gpu_memory_utilization=0.97)  # for the states
    weights = 2 * (MODEL.parameters - MODEL.table_rows * MODEL.hidden_size)
    for streams in (1, STREAMS):
        result = run(engine, random_requests(engine, streams, PROMPT, TOKENS))
        read = weights + streams * (2 * MODEL.cached_numbers(PROMPT + TOKENS // 2) + STATE_BYTES)
        shares = [size / limits.bytes_a_second / result.step_seconds for size in (read, read + streams * STATE_BYTES)]
        print(
            f"{streams} streams: {result.tokens_a_second:.1f} tokens/s, {result.step_seconds * 1e3:.2f} ms a step, "
            f"{shares[0]:.0%} of the floor with states read, {shares[1]:.0%} with states read and written ({limits})"
        )
    first_token(engine)


def with_mtp(shape: str) -> None:
    engine = start(shape, quantization="fp8", drafter="mtp", draft_tokens=DRAFTS, max_num_seqs=1)
    replay, answers = Replay(engine), run(engine, random_requests(engine, 1, PROMPT, TOKENS)).answers
    replay.answers, replay.spoiler = answers, every(TOKENS_A_ROUND)
    result = run(engine, random_requests(engine, 1, PROMPT, TOKENS), tail=2 * (1 + DRAFTS))
    if result.answers != answers or engine.stats().drafter_failures:
        raise SystemExit("the head failed, or changed the answer")
    print(f"one stream: {result.tokens_a_second:.1f} tokens/s, {result.tokens / result.rounds:.2f} tokens a round")
    replay.answers = {}
    first_token(engine)


PARTS = {
    "kernels": kernels,
    "27b": plain,
    "27b-fp8": lambda: with_mtp("qwen3.5-27b"),
    "35b-fp8": lambda: with_mtp("qwen3.5-35b-a3b"),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
