"""Works out what `--drafter` names, and checks it against the target before any weight is fetched."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from samedraw.workers.checkpoint import locate, read_json
from samedraw.workers.config import MAX_DRAFT_TOKENS, EngineConfig, StartupError
from samedraw.workers.drafters.draft_model import DraftModel
from samedraw.workers.drafters.heads.checkpoint import HeadWeights
from samedraw.workers.drafters.heads.dflash import DFlash
from samedraw.workers.drafters.heads.eagle3 import Eagle3
from samedraw.workers.drafters.heads.formats import DFlashSpec, Eagle3Spec, read_head
from samedraw.workers.drafters.interface import DraftContext, Drafter
from samedraw.workers.drafters.ngram import NgramHints
from samedraw.workers.models.decoder import Decoder
from samedraw.workers.models.loader import Loader
from samedraw.workers.models.source import ModelSource
from samedraw.workers.models.weights import DummyWeights
from samedraw.workers.parallel import Shard
from samedraw.workers.scheduling.speculation import DrafterTraits, HintSource


@dataclass(frozen=True, slots=True)
class DrafterChoice:
    traits: DrafterTraits
    hint_source: HintSource | None = None
    load: Callable[[Loader, DraftContext], Drafter] | None = None  # given the target's loader
    taps: tuple[int, ...] = ()  # the target's layers whose input it reads
    parameters: int = 0


def choose_drafter(config: EngineConfig, target: ModelSource, hint_source: HintSource | None) -> DrafterChoice:
    most = MAX_DRAFT_TOKENS if config.fixed_draft_tokens is None else config.fixed_draft_tokens
    if most == 0:
        return DrafterChoice(DrafterTraits())
    if hint_source is not None or config.drafter == "ngram":
        return DrafterChoice(DrafterTraits(most), hint_source or NgramHints())
    head = read_head(read_json(locate(config.drafter, weights=False) / "config.json"), target.architecture)
    if head is not None:
        return _head(config.drafter, head, target.dummy, most)
    return _draft_model(ModelSource.open(config.drafter, None, target.dummy), target, most)


def remote_draft_config(config: EngineConfig, target_config: EngineConfig) -> EngineConfig:
    """Check the model of `config` as a drafter in an engine of its own, and fit its context to the target's."""
    dummy = config.load_format == "dummy"
    target = ModelSource.open(target_config.model, target_config.revision, dummy)
    if read_head(read_json(locate(config.model, weights=False) / "config.json"), target.architecture) is not None:
        raise StartupError(
            f"--draft-placement remote needs a draft model: {config.model} is a head, which reads the target's "
            "hidden states, and only token ids cross"
        )
    drafter = ModelSource.open(config.model, None, dummy)
    _check_same_tokens(drafter, target)
    if drafter.architecture.table_rows < target.vocab_size:
        rows = drafter.architecture.table_rows
        raise StartupError(f"the drafter {drafter.name} embeds {rows} tokens, but the model has {target.vocab_size}")
    context = target_config.max_model_len or target.architecture.max_positions
    return replace(config, max_model_len=min(context, drafter.architecture.max_positions))


def _check_same_tokens(drafter: ModelSource, target: ModelSource) -> None:
    if drafter.tokenizer is not None and target.tokenizer is not None:
        theirs, ours = drafter.tokenizer.get_vocab(), target.tokenizer.get_vocab()
        if different := theirs.items() ^ ours.items():
            first = min(index for _, index in different)
            raise StartupError(f"the drafter {drafter.name} has another tokenizer than the model: id {first} differs")


def _draft_model(source: ModelSource, target: ModelSource, most: int) -> DrafterChoice:
    def load(target_loader: Loader, context: DraftContext) -> Drafter:
        # Every rank runs the whole drafter: its passes are too short to pay for collectives.
        loader = replace(target_loader, source=source.weights(target_loader.device), shard=Shard(), drafts=True)
        return DraftModel(Decoder(loader, source.architecture, target.vocab_size, source.name), context)

    _check_same_tokens(source, target)
    traits = DrafterTraits(most, source.architecture.max_positions, serial=True, reads_tokens=True)
    return DrafterChoice(traits, load=load, parameters=source.architecture.parameters)


def _head(name: str, spec: Eagle3Spec | DFlashSpec, dummy: bool, most: int) -> DrafterChoice:
    def load(target_loader: Loader, context: DraftContext) -> Drafter:
        weights = DummyWeights(target_loader.device) if dummy else HeadWeights(name)
        loader = replace(target_loader, source=weights, shard=Shard())
        head = Eagle3(loader, spec, context) if isinstance(spec, Eagle3Spec) else DFlash(loader, spec, context)
        if isinstance(weights, HeadWeights):
            weights.check_all_read()
        return head

    if isinstance(spec, Eagle3Spec):
        traits = DrafterTraits(most, serial=True, extra_positions=1, recomputed_positions=1)
    else:
        traits = DrafterTraits(min(most, spec.most_tokens), extra_positions=spec.block_size)
    layers_alone = replace(spec.architecture, table_rows=0)
    return DrafterChoice(traits, load=load, taps=spec.taps, parameters=layers_alone.parameters)
