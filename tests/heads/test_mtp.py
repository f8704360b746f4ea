"""A checkpoint's own head gives transformers' logits. A wrong one would show nowhere else but in speed."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from samedraw.workers.config import StartupError
from tests.mtp_heads import MTP_FAMILIES, WithHead
from tests.tiny_models import VOCAB_SIZE, save_model
from tests.workers.harness import fill_kv_with_nan, prompt_of, request, run, small_engine
from tests.workers.ranks import replica

BIAS = ((8, 40.0), (9, 40.0))  # with two tokens to choose from, even a random head is often right
REQUESTS = [request(70, 14, seed, temperature=3.0, top_k=2, logit_bias=BIAS) for seed in (1, 2)]  # past index_topk
DRAFTING = {"drafter": "auto", "draft_tokens": 3}


def drafts_and_logits(model):
    """The answers, and for each draft the tokens before its round, the round's earlier drafts, and its logits."""
    engine = small_engine(model, **DRAFTING, dtype="float32", enforce_eager=True, max_num_batched_tokens=48)
    fill_kv_with_nan(engine)
    context, seen = engine._runner.context, []
    draft, bias = context.chooser.draft, torch.zeros(VOCAB_SIZE).index_fill(0, torch.tensor([8, 9]), 40.0)

    def spy(logits, slots, positions, *rest):
        for found, slot, position in zip(logits.cpu(), slots.tolist(), positions.tolist(), strict=True):
            tokens, length = context.state.tokens[slot, :position].tolist(), int(context.state.lengths[slot])
            seen.extend([(tokens[:length], tokens[length:], found - bias)] if slot else [])
        draft(logits, slots, positions, *rest)

    context.chooser.draft = spy
    answers = run(engine, REQUESTS)
    assert (engine.info.drafter, engine.stats().drafter_failures) == ("mtp", 0)
    assert 0 < sum(answer.accepted for answer in answers) < sum(answer.drafted for answer in answers) <= len(seen)
    return answers, seen


def largest_error(pair, seen):
    return max((found - pair.draft_logits(*known)[:VOCAB_SIZE]).abs().max() for *known, found in seen)


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_the_heads_logits_match_and_the_answers_are_those_of_no_drafter(family, tmp_path):
    pair = WithHead(family)
    model = pair.save(tmp_path)
    answers, seen = drafts_and_logits(model)
    assert largest_error(pair, seen[:3] + seen[-4:]) < 1e-3
    assert answers == run(small_engine(model, dtype="float32", enforce_eager=True), REQUESTS)


def test_later_drafts_attend_where_the_first_did_if_the_config_says_so(tmp_path):
    pair = WithHead("glm5")
    _, seen = drafts_and_logits(pair.save(tmp_path, index_share_for_mtp_iteration=True))
    for tokens, drafts, found in seen[:6] + seen[-3:]:
        first = len(tokens) - 2

        def share(module, inputs, picks, first=first):
            picks[:, first:] = picks[:, first].clone()

        if drafts:
            assert largest_error(pair, [(tokens, drafts, found)]) > 1e-2
        with pair.head.model.layers[0].self_attn.indexer.register_forward_hook(share):
            assert largest_error(pair, [(tokens, drafts, found)]) < 1e-3


@pytest.mark.parametrize("family", ["deepseek-v3", "glm4-moe"])
def test_the_oracle_is_wired_as_transformers_own_head(family, tmp_path):
    pair, tokens = WithHead(family), torch.tensor([prompt_of(20)])
    target = transformers.AutoModelForCausalLM.from_pretrained(pair.save(tmp_path), dtype=torch.float32)
    target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]  # where it looks for the head
    states = target.model(tokens[:, :-1]).last_hidden_state
    seen, positions = torch.ones_like(tokens[:, 1:]), torch.arange(1, 20)[None]
    _, logits, _ = MtpModel.from_pretrained(target)(tokens[:, 1:], states, seen, positions, None)
    torch.testing.assert_close(logits[0, 0], pair.draft_logits(tokens[0].tolist(), []), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "ranks"), [("glm5", 3), ("qwen3.5-moe", 2)])
def test_ranks_share_the_head_and_draft_as_one_does(family, ranks, tmp_path):
    model = WithHead(family).save(tmp_path)
    alone = run(small_engine(model, **DRAFTING), REQUESTS)
    with replica(model, ranks, **DRAFTING, enable_expert_parallel=True) as engine:
        answers = run(engine, REQUESTS)
    assert answers == alone
    assert [answer.accepted for answer in answers] == [answer.accepted for answer in alone]


def test_a_missing_head_stops_start_up_only_if_it_was_asked_for(tmp_path, tiny_model):
    pair = WithHead("glm4-moe")
    whole, bare = pair.save(tmp_path / "whole"), save_model(pair.target, tmp_path / "bare")
    fallen_back, drafting = (small_engine(model, **DRAFTING, enforce_eager=True).info for model in (bare, whole))
    assert (fallen_back.drafter, fallen_back.fingerprint) == ("ngram", drafting.fingerprint)
    with pytest.raises(StartupError, match=r"has no tensor model\.layers\.2\.enorm\.weight"):
        small_engine(bare, drafter="mtp")
    with pytest.raises(StartupError, match="needs a head for multi-token prediction"):
        small_engine(tiny_model, drafter="mtp")

    file = f"{whole}/model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    del tensors["model.layers.2.eh_proj.weight"]
    save_file(tensors, file)
    with pytest.raises(StartupError, match=r"has no tensor model\.layers\.2\.eh_proj\.weight"):
        small_engine(whole, drafter="auto")
