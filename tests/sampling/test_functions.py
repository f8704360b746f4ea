import inspect
import subprocess
import sys

import pytest
import torch

from samedraw import sampling
from samedraw.kernels.reference import sampling as reference
from samedraw.kernels.sampling_types import Draws
from tests.kernels.sampling.cases import random_keys, random_logits

DRAWING = "deterministic=True generator=None check_nan=False seed=None offset=None"
FROM_PROBS = f"{DRAWING} return_valid=False * batch_invariant=False out=None"
BOTH_FILTERS = f"top_k top_p indices=None filter_apply_order=top_k_first {DRAWING}"
FLASHINFER_0_7_8 = {
    "softmax": "logits temperature=None enable_pdl=None * batch_invariant=False out_dtype=None out=None",
    "sampling_from_logits": f"logits indices=None {DRAWING} * batch_invariant=False temperature=None "
    "return_logprob=False out=None logprob_out=None",
    "sampling_from_probs": f"probs indices=None {FROM_PROBS}",
    "top_p_sampling_from_probs": f"probs top_p indices=None {FROM_PROBS}",
    "top_k_sampling_from_probs": f"probs top_k indices=None {FROM_PROBS}",
    "min_p_sampling_from_probs": f"probs min_p indices=None {FROM_PROBS}",
    "top_k_top_p_sampling_from_probs": f"probs {BOTH_FILTERS} return_valid=False top_k_max=None * "
    "batch_invariant=False out=None",
    "top_k_top_p_sampling_from_logits": f"logits {BOTH_FILTERS} top_k_max=None * batch_invariant=False "
    "temperature=None return_logprob=False return_kept_logprob=False out=None logprob_out=None kept_logprob_out=None",
    "top_p_renorm_probs": "probs top_p is_deterministic=False",
    "top_k_renorm_probs": "probs top_k is_deterministic=False",
    "top_k_mask_logits": "logits top_k",
    "chain_speculative_sampling": "draft_probs draft_token_ids target_probs maybe_output_accepted_token_num=None "
    "maybe_output_emitted_draft_token_num=None deterministic=True generator=None seed=None offset=None",
}
SAMPLERS = [
    ("sampling_from_logits", {"temperature": 0.7}),
    ("sampling_from_probs", {}),
    ("top_p_sampling_from_probs", {"top_p": 0.8}),
    ("top_k_sampling_from_probs", {"top_k": 5}),
    ("min_p_sampling_from_probs", {"min_p": 0.1}),
    ("top_k_top_p_sampling_from_probs", {"top_k": 20, "top_p": 0.6}),
    ("top_k_top_p_sampling_from_probs", {"top_k": 20, "top_p": 0.6, "filter_apply_order": "joint"}),
    ("top_k_top_p_sampling_from_logits", {"top_k": 20, "top_p": 0.6, "temperature": 1.5}),
    ("top_k_top_p_sampling_from_logits", {"top_k": 20, "top_p": 0.6, "filter_apply_order": "joint"}),
]


@pytest.mark.parametrize("name", FLASHINFER_0_7_8)
def test_signatures_are_flashinfers(name):
    words = []
    for parameter in inspect.signature(getattr(sampling, name)).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        words.append(parameter.name + ("" if parameter.default is parameter.empty else f"={parameter.default}"))
    assert " ".join(words) == FLASHINFER_0_7_8[name]


@pytest.mark.parametrize(("name", "settings"), SAMPLERS)
def test_each_sampler_draws_the_references_tokens(device, name, settings):
    values, seeds = random_logits(19, 1024), random_keys(19)
    values = values.softmax(dim=1) if name.endswith("probs") else values
    numbers = {key: value for key, value in settings.items() if key != "filter_apply_order"}
    draws = Draws(seeds, 7, **numbers, from_probs=name.endswith("probs"), joint=len(numbers) < len(settings))
    tokens = getattr(sampling, name)(values.to(device), **settings, seed=seeds.to(device), offset=7)
    assert tokens.dtype == torch.int32
    assert torch.equal(tokens.cpu(), reference.sample(values, draws))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_any_float_dtype_and_layout_draws_as_contiguous_fp32(device, dtype):
    logits = random_logits(6, 2048).to(device, dtype)
    for view in (logits[::2, :1024], logits[:3, ::2]):
        expected = sampling.sampling_from_logits(view.float().contiguous(), seed=1, offset=0)
        assert torch.equal(sampling.sampling_from_logits(view, seed=1, offset=0), expected)


def test_indices_pick_rows_with_their_filters_and_set_the_dtype(device):
    logits, indices = random_logits(3, 1024).to(device), torch.tensor([2, 0, 2, 2, 1] * 4, device=device)
    top_k, top_p = torch.tensor([1, 2**40, 9], device=device), torch.tensor([0.9, 0.5, 1.0], device=device).half()
    keys = {"seed": random_keys(20).to(device), "offset": 0}
    tokens = sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p, indices, **keys)
    gathered = sampling.top_k_top_p_sampling_from_logits(logits[indices], top_k[indices], top_p[indices], **keys)
    assert tokens.dtype == torch.int64
    assert tokens.tolist() == gathered.tolist()


@pytest.mark.parametrize("top_k", [0, -1, 1025, 2**31, 2**70])
def test_these_top_k_filter_nothing(top_k):
    probs = random_logits(19, 1024).softmax(dim=1)
    tokens = sampling.top_k_sampling_from_probs(probs, top_k, seed=3, offset=0)
    assert torch.equal(tokens, sampling.sampling_from_probs(probs, seed=3, offset=0))


def test_logprobs_and_tokens_go_to_the_callers_buffers(device):
    logits = random_logits(6, 1024).view(2, 3, 1024).to(device)
    out, logprob_out = torch.empty(2, 3, dtype=torch.int32, device=device), torch.empty(2, 3, device=device)
    tokens, logprobs, kept = sampling.top_k_top_p_sampling_from_logits(
        logits, 10, 1.0, temperature=0.5, out=out, logprob_out=logprob_out, return_kept_logprob=True
    )
    assert tokens is out and logprobs is logprob_out
    for result, source in [(logprobs, logits), (kept, sampling.top_k_mask_logits(logits, 10))]:
        expected = (source / 0.5).log_softmax(dim=2).gather(2, tokens.long()[..., None])[..., 0]
        torch.testing.assert_close(result, expected)


def test_a_row_that_cannot_be_drawn_from_is_marked_as_flashinfer_marks_it(device):
    probs = torch.zeros(3, 1024, device=device)
    probs[1, 5], probs[2, 6] = 1.0, torch.nan
    tokens, valid = sampling.sampling_from_probs(probs, return_valid=True)
    assert (tokens.tolist(), valid.tolist()) == ([0, 5, 0], [False, True, False])
    assert sampling.sampling_from_probs(probs).tolist() == [0, 5, 0]
    assert sampling.sampling_from_probs(probs, batch_invariant=True).tolist() == [-1, 5, -1]
    with pytest.raises(ValueError, match="NaN"):
        sampling.sampling_from_probs(probs, check_nan=True)


def test_rows_become_rows_in_flashinfers_dtypes(device):
    logits = random_logits(4, 1024).to(device, torch.bfloat16)
    temperature = torch.tensor([0.5, 1.0, 2.0, 3.0], device=device)
    probs = sampling.softmax(logits, temperature)
    torch.testing.assert_close(probs, (logits.float() / temperature[:, None]).softmax(dim=1))
    assert torch.equal(sampling.softmax(logits, temperature, batch_invariant=True), probs.bfloat16())
    halves = probs.bfloat16()
    expected = reference.filtered_probs(halves, Draws(top_k=9, from_probs=True))
    torch.testing.assert_close(sampling.top_k_renorm_probs(halves, 9), expected.bfloat16())
    expected = reference.filtered_probs(halves, Draws(top_p=0.7, from_probs=True))
    torch.testing.assert_close(sampling.top_p_renorm_probs(halves, 0.7), expected)
    dropped = logits < logits.topk(9).values[:, -1:]
    assert torch.equal(sampling.top_k_mask_logits(logits, 9), logits.masked_fill(dropped, -torch.inf))


def test_a_chain_pads_its_tokens_adds_to_the_counts_and_counts_trips(device):
    certain = torch.eye(1024, device=device)
    drafts = torch.tensor([[1, 2, 3], [1, 9, 3], [1, 2, 3]], device=device)
    draft_probs, target_probs = certain[drafts], certain[1:5].expand(3, 4, 1024)
    draft_probs[2, 1, 700] = -torch.inf
    counts = torch.full((2, 3), 10, dtype=torch.int32, device=device).unbind()
    before = sampling.guard_trips(device).item()
    tokens, accepted, emitted = sampling.chain_speculative_sampling(draft_probs, drafts, target_probs, *counts)
    assert tokens.tolist() == [[1, 2, 3, 4], [1, 2, -1, -1], [1, 2, -1, -1]]
    assert accepted is counts[0] and emitted is counts[1]
    assert (accepted.tolist(), emitted.tolist()) == ([13, 12, 12], [13, 11, 11])
    assert sampling.guard_trips(device).item() == before + 1


def test_empty_batches_and_chains_without_drafts_work(device):
    empty, no_drafts = torch.empty(0, 1024, device=device), torch.empty(2, 0, dtype=torch.int32, device=device)
    assert sampling.top_p_sampling_from_probs(empty, 0.9, check_nan=True).shape == (0,)
    assert sampling.softmax(empty).shape == sampling.top_k_mask_logits(empty, 3).shape == (0, 1024)
    target = torch.eye(1024, device=device)[3:5, None]
    assert sampling.chain_speculative_sampling(target[:, :0], no_drafts, target)[0].tolist() == [[3], [4]]
    assert sampling.chain_speculative_sampling(target[:0, :0], no_drafts[:0], target[:0])[0].shape == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"seed": 1}, "seed and offset go together"),
        ({"offset": 0}, "seed and offset go together"),
        ({"seed": 2**64, "offset": 0}, "seed must be an integer that fits 64 bits"),
        ({"seed": torch.zeros(3, dtype=torch.int64), "offset": 0}, "one for each of 2 rows"),
        ({"seed": torch.zeros(2, dtype=torch.int32), "offset": 0}, "int64 or uint64"),
        ({"seed": torch.zeros(2, dtype=torch.int64, device="meta"), "offset": 0}, "seed must be on cpu"),
        ({"top_k": 0.5}, "top_k must be an integer"),
        ({"top_p": torch.nan}, "top_p must be a finite number"),
        ({"temperature": torch.inf}, "temperature must be a finite number"),
        ({"temperature": -1}, "temperature must be a finite number, at least 0"),
        ({"filter_apply_order": "top_p_first"}, "filter_apply_order"),
        ({"indices": torch.zeros(2)}, "indices must be int32 or int64"),
        ({"out": torch.zeros(2)}, "out must be torch.int32"),
        ({"logits": torch.zeros(5)}, "rows, vocabulary"),
        ({"logits": torch.zeros(2, 0)}, "vocabulary of logits"),
        ({"logits": torch.zeros(1, 1).expand(2, 2**22 + 1)}, "from 1 to 4194304"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        sampling.top_k_top_p_sampling_from_logits(**{"logits": torch.zeros(2, 5), "top_k": 3, "top_p": 0.9} | arguments)


def test_sampling_on_the_cpu_needs_no_ray_triton_or_compiler():
    program = """
import sys
sys.modules.update({"ray": None, "triton": None, "torch._dynamo": None})
import torch, samedraw.sampling
print(samedraw.sampling.sampling_from_probs(torch.eye(3)).tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[0, 1, 2]"


@pytest.mark.gpu
def test_more_than_two_billion_elements_take_little_extra_memory():
    logits = torch.zeros(14200, 151936, dtype=torch.bfloat16, device="cuda")
    peaks = torch.arange(14200, device="cuda") * 10
    logits[torch.arange(14200), peaks] = 60.0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert torch.equal(sampling.top_k_top_p_sampling_from_logits(logits, 50, 0.9).long(), peaks)
    assert torch.cuda.max_memory_allocated() - before < logits.nbytes / 10
    probs = sampling.softmax(logits, batch_invariant=True).view(7100, 2, -1)
    tokens, _, _ = sampling.chain_speculative_sampling(probs[:, :1], peaks[::2, None], probs)
    assert torch.equal(tokens.flatten().long(), peaks)
