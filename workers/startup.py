"""Builds an engine's parts from its config: checks first, then weights, KV, graphs and timings."""

import logging
import os
from dataclasses import dataclass

import torch
from tqdm import tqdm

from samedraw.kernels.layer_types import PAGE_TOKENS
from samedraw.workers.calibration import measure_costs
from samedraw.workers.checkpoint import first_line
from samedraw.workers.config import EngineConfig, Rendezvous, StartupError
from samedraw.workers.drafters.interface import DraftContext
from samedraw.workers.drafters.load import DrafterChoice, choose_drafter
from samedraw.workers.execution.chooser import Chooser, RejectionChooser
from samedraw.workers.execution.graphs import Graphs
from samedraw.workers.execution.runner import Runner
from samedraw.workers.execution.state import SequenceState
from samedraw.workers.execution.target import Target
from samedraw.workers.fingerprint import fingerprint
from samedraw.workers.grammar import Grammars
from samedraw.workers.memory import MemoryBudget
from samedraw.workers.models.decoder import Decoder
from samedraw.workers.models.loader import Loader
from samedraw.workers.models.source import ModelSource
from samedraw.workers.parallel import Shard, join
from samedraw.workers.protocol import EngineInfo
from samedraw.workers.scheduling.draft_length import AdaptiveLengths, DraftLengths, FixedLengths
from samedraw.workers.scheduling.pages import PagePool
from samedraw.workers.scheduling.plan import StepLimits
from samedraw.workers.scheduling.speculation import HintSource, Speculation

_log = logging.getLogger(__name__)

_MOST_OUTPUTS = 1024  # rows of logits in a step: they are the largest working tensors
# Of KV, by default. It depends on the model alone: the context limit is part of an answer, and free memory is not.
_MOST_SEQUENCE_BYTES = 48 << 30


@dataclass(frozen=True, slots=True)
class Parts:
    info: EngineInfo
    shard: Shard
    runner: Runner
    pool: PagePool
    speculation: Speculation
    grammars: Grammars
    overlaps: bool  # whether a step is launched before the last one is read


@torch.inference_mode()
def start(config: EngineConfig, rendezvous: Rendezvous | None, hint_source: HintSource | None) -> Parts:
    try:
        return _start(config, rendezvous, hint_source)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"too little memory: {first_line(error).partition(' If reserved')[0]}") from error


def _start(config: EngineConfig, rendezvous: Rendezvous | None, hint_source: HintSource | None) -> Parts:
    device = _open_device(config)
    model = ModelSource.open(config.model, config.revision, dummy=config.load_format == "dummy")
    drafter = choose_drafter(config, model, hint_source)
    max_model_len, limits = _context_limit(config, model), _step_limits(config, device, drafter)
    dtype_name = (
        config.dtype if config.dtype != "auto" else "float16" if model.stored_dtype == "float16" else "bfloat16"
    )
    dtype = getattr(torch, dtype_name)
    budget = MemoryBudget(config, device)
    parameters = model.architecture.parameters // config.tensor_parallel_size + drafter.parameters
    budget.check_weights(
        parameters * (dtype.itemsize if device.type == "cuda" or model.stored_dtype == "float32" else 2)
    )

    shard = join(config.tensor_parallel_size, rendezvous, device)  # before downloads set the ranks far apart
    loader = Loader(model.weights(device), device, dtype, shard, max_model_len + drafter.traits.extra_positions)
    runner = _load(config, model, drafter, loader, limits)
    pages = _allocate_kv(runner, budget, shard)
    if device.type == "cuda" and shard.capturable and not config.enforce_eager:
        runner.context.graphs.capture(runner.stages())

    lengths: DraftLengths = FixedLengths()
    if config.fixed_draft_tokens is None:
        lengths = AdaptiveLengths(*measure_costs(runner), drafter.traits.serial)
    exact = config.verifier == "rejection"
    info = EngineInfo(
        fingerprint=fingerprint(config, model, loader, max_model_len),
        vocab_size=model.vocab_size,
        max_model_len=max_model_len,
        max_num_seqs=limits.sequences,
        kv_cache_tokens=pages * PAGE_TOKENS,
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        dtype=dtype_name,
        drafter=config.drafter,
        replayable=not exact,
    )
    _log.debug("Started %s", info)
    return Parts(
        info,
        shard,
        runner,
        PagePool(pages),
        Speculation(drafter.traits, lengths, limits, model.vocab_size, drafter.hint_source, exact),
        Grammars(model.tokenizer, model.vocab_size, model.eos_ids),
        # Hints made before the last step is read are a step stale, which would move rejection sampling's rounds.
        overlaps=device.type == "cuda" and not (exact and drafter.hint_source),
    )


def _open_device(config: EngineConfig) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise StartupError("--device cuda was asked for, but torch sees no GPU")
    if config.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    from samedraw.kernels.cpu import set_threads

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    set_threads(config.cpu_threads or cores)
    torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
    return torch.device("cpu")


def _context_limit(config: EngineConfig, model: ModelSource) -> int:
    own = model.architecture.max_positions
    if config.max_model_len is not None and config.max_model_len > own:
        raise StartupError(f"--max-model-len {config.max_model_len} is past the model's limit of {own} tokens")
    if config.max_model_len is not None:
        return config.max_model_len
    token_bytes = sum(4 * layer.kv_heads * layer.head_size for layer in model.architecture.layers)
    if own * token_bytes <= _MOST_SEQUENCE_BYTES:
        return own
    shorter = 1 << (_MOST_SEQUENCE_BYTES // token_bytes).bit_length() - 1
    _log.warning("The context is limited to %d tokens of the model's %d; --max-model-len raises it", shorter, own)
    return shorter


def _step_limits(config: EngineConfig, device: torch.device, drafter: DrafterChoice) -> StepLimits:
    rows = config.max_num_batched_tokens or (2048 if device.type == "cuda" else 256)
    round_rows = 1 + drafter.traits.most_tokens if config.verifier == "rejection" else 1
    if rows < round_rows:
        raise StartupError(f"--max-num-batched-tokens {rows} cannot hold one round of {round_rows} tokens")
    outputs = min(rows, max(_MOST_OUTPUTS, config.max_num_seqs))
    return StepLimits(min(config.max_num_seqs, outputs // round_rows), rows, outputs)


def _load(
    config: EngineConfig, model: ModelSource, drafter: DrafterChoice, loader: Loader, limits: StepLimits
) -> Runner:
    decoder = Decoder(loader, model.architecture, model.vocab_size, model.name)
    state = SequenceState(limits.sequences, loader.max_positions, loader.device)
    if config.verifier == "rejection":
        chooser: Chooser = RejectionChooser(state, model.vocab_size, limits.outputs, drafter.load is not None)
    else:
        chooser = Chooser(state, model.vocab_size, limits.outputs)
    activation_dtype = loader.dtype if loader.device.type == "cuda" else torch.float32
    target = Target(decoder, state, chooser, limits, drafter.taps, activation_dtype)
    context = DraftContext(target, state, chooser, Graphs(), limits)
    return Runner(context, drafter.load(loader, context) if drafter.load else None)


def _allocate_kv(runner: Runner, budget: MemoryBudget, shard: Shard) -> int:
    state, limits = runner.context.state, runner.context.limits
    working_bytes = _warm_up(runner) if state.device.type == "cuda" else 0
    page_bytes = sum(attention.page_bytes for attention in runner.attentions)
    sequence_pages = -(-state.max_positions // PAGE_TOKENS)
    pages = min(shard.exchange(budget.kv_pages(page_bytes, sequence_pages, limits.sequences, working_bytes)))
    for attention in runner.attentions:
        attention.allocate(1 + pages)
    return pages


def _warm_up(runner: Runner) -> int:
    """Run every stage on padding, so that nothing compiles once ready. Returns the most memory that one took."""
    for attention in runner.attentions:
        attention.allocate(1)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    for function, *arguments in tqdm(runner.stages(), "Compiling kernels", delay=1):
        function(*arguments)
    return torch.cuda.max_memory_reserved() - before
