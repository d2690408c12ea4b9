"""`Speculator` around a small model, against sampling a token at a time in float64."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import lantern_kernels as lk
from lantern_kernels.dispatch import backends
from support.noise import gumbel
from support.toy import Toy

PROMPTS = torch.tensor([[1, 2], [3, 4], [0, 0], [0, 0]])  # two requests, then their null prompts
GUIDED = {"cfg_scale": 2.0, "temperature": 0.9, "top_k": 12}
WAYS = ["chain", "mask", "tree_attention"]


def speculate(model, way, prompts=PROMPTS, mistake=None, **options):
    """A user's loop under guidance. Returns the Speculator, and each step with what it kept."""
    cond, uncond = model.prefill(prompts).chunk(2)
    spec = lk.Speculator(cond, uncond_logits=uncond, tree=way != "chain", **options)
    history = []
    for step in spec:
        first = prompts.shape[1] + step.start
        extra = {} if way == "chain" else {"depth": step.depth.repeat(2, 1)}
        if way == "tree_attention":
            extra["tree"] = step.tree
        elif way == "mask" and mistake != "mask overwritten":
            mask = step.mask(torch.ones_like(prompts), slots=model.slots)
            extra["mask"] = mask == 0 if mistake == "boolean mask" else mask
        cond, uncond = model.cached(step.tokens.repeat(2, 1), first, **extra).chunk(2)
        kept = spec.accept(cond, uncond_logits=uncond)
        if mistake == "conditional rows compacted":
            lk.compact_cache([x[: len(kept)] for pair in model.cache for x in pair], kept, first)
        elif way != "chain" and mistake != "no compaction":
            lk.compact_cache(model.cache, kept, first)
        history.append((step, kept))
    return spec, history


def one_at_a_time(model, request, seed, length, forced=None, token_range=(0, 24)):
    """Gumbel-max sampling under GUIDED, with no cache and none of the package's code."""
    ids = PROMPTS[[request, request + 2]]
    for position in range(length):
        cond, uncond = model.uncached(ids)[:, -1].double().numpy()
        z = np.full(24, -np.inf)
        z[slice(*token_range)] = (uncond + 2 * (cond - uncond))[slice(*token_range)]
        z[z < np.sort(z)[-12]] = -np.inf
        token = np.argmax(z / 0.9 + gumbel(seed, position, 24))
        if forced is not None and forced[position] >= 0:
            token = forced[position]
        ids = F.pad(ids, (0, 1), value=int(token))
    return ids[0, 2:].tolist()


@pytest.mark.parametrize(
    ("way", "nodes", "row"),
    [("chain", 1, None), ("chain", 2, 1), ("chain", 7, None), ("chain", 256, 5)]
    + [(way, nodes, 5) for way in WAYS[1:] for nodes in (3, 24)],
)
def test_the_tokens_are_plain_samplings(way, nodes, row):
    model = Toy()
    spec, history = speculate(model, way, length=40, row=row, nodes=nodes, seeds=[5, 6], **GUIDED)
    assert spec.tokens.tolist() == [one_at_a_time(model, b, 5 + b, 40) for b in range(2)]
    assert spec.steps == 1 + len(history) and (spec.steps < 40 or nodes < 4)
    start = 0
    for step, kept in history:
        assert step.start == start and step.tokens.shape == (2, min(nodes, 39 - start))
        path = step.tokens.gather(1, kept)
        assert torch.equal(path, spec.tokens[:, start : start + kept.shape[1]])
        assert (step.depth.gather(1, kept) == torch.arange(kept.shape[1])).all()
        start += kept.shape[1]
    assert start == 39


@pytest.mark.parametrize("way", WAYS[:2])
def test_every_back_end_gives_them(way, backend, device):
    options = {"length": 6, "row": 2, "nodes": 4, "seeds": [8], "backend": backend} | GUIDED
    spec, _ = speculate(Toy(device=device), way, PROMPTS[::2].to(device), **options)
    assert spec.tokens.tolist() == [one_at_a_time(Toy(), 0, 8, 6)]


FORCED = [22, -1, -1, -1, 23] * 6  # outside the range of the sampled tokens


@pytest.mark.parametrize("way", WAYS[:2])
def test_forced_tokens_and_a_range(way):
    model = Toy()
    options = {"forced": FORCED, "token_range": (2, 20)}
    spec, history = speculate(model, way, length=30, row=5, seeds=[1, 2], **options, **GUIDED)
    assert spec.tokens.tolist() == [one_at_a_time(model, b, 1 + b, 30, **options) for b in range(2)]
    assert all(((step.tokens >= 2) & (step.tokens < 24)).all() for step, _ in history)
    logits = model.uncached(torch.cat([PROMPTS, spec.tokens.repeat(2, 1)], 1))[:, 1:-1]
    spec.audit(logits[:2], uncond_logits=logits[2:])


def test_a_forced_position_reads_no_logits():
    spec = lk.Speculator(torch.full((1, 5), torch.nan), length=4, seeds=[0], forced=[7, 8, 9, 7])
    for step in spec:
        assert step.tokens.tolist() == [[7, 8, 9]]
        spec.accept(torch.full((1, 3, 5), torch.nan))
    assert spec.tokens.tolist() == [[7, 8, 9, 7]] and spec.steps == 2


def test_a_relaxed_rule_keeps_forced_tokens_and_the_range():
    neighbors = lk.proximity_table(Toy().table[2:20], 17)
    rule = lk.BoundedTV(neighbors, 0.9, offset=2)
    options = {"length": 30, "seeds": [1, 2], "forced": FORCED, "token_range": (2, 20)} | GUIDED
    relaxed, _ = speculate(Toy(), "chain", rule=rule, **options)
    exact, _ = speculate(Toy(), "chain", rule=lk.BoundedTV(neighbors, 0, offset=2), **options)
    forced = torch.tensor(FORCED)
    sampled = relaxed.tokens[:, forced < 0]
    assert (relaxed.tokens[:, forced >= 0] == forced[forced >= 0]).all()
    assert sampled.min() >= 2 and sampled.max() < 20 and relaxed.steps < exact.steps


def test_requests_have_their_own_settings_and_seeds_of_64_bits():
    settings = {"temperature": torch.tensor([0.9, 0.0]), "top_k": torch.tensor([12, 0])}
    seeds = [2**64 - 3, 0]
    spec, _ = speculate(Toy(), "chain", length=12, seeds=seeds, cfg_scale=2, **settings)
    assert spec.tokens[0].tolist() == one_at_a_time(Toy(), 0, -3, 12)
    cond, uncond = Toy().uncached(torch.cat([PROMPTS[1::2], spec.tokens[[1, 1]]], 1))[:, 1:-1]
    assert torch.equal(spec.tokens[1], (2 * cond - uncond).argmax(1))


# A model of three tokens whose logits depend on the last two. Token 3 stands before the first.
TABLE = torch.randn(4, 4, 3, generator=torch.Generator().manual_seed(3)) * 0.8
OTHERS = torch.tensor([[1, 2], [2, 0], [0, 1]])


def markov(seeds, length, rule):
    spec = lk.Speculator(TABLE[3, 3].expand(len(seeds), 3), length=length, seeds=seeds, rule=rule)
    for step in spec:
        known = F.pad(spec.tokens, (1, 0), value=3)
        before = torch.cat([known[:, step.start, None], step.tokens[:, :-1]], 1)
        spec.accept(TABLE[before, step.tokens])
    return spec.tokens


@pytest.mark.parametrize("rule", [lk.Exact(), lk.BoundedTV(OTHERS, 0.0)], ids=["recall", "jacobi"])
def test_requests_that_advance_together_follow_the_enumerated_distribution(rule):
    tokens = torch.cat([markov([3 * run, 3 * run + 1, 3 * run + 2], 5, rule) for run in range(900)])
    p = TABLE.double().softmax(2)
    expected = torch.zeros(3, 3, 3, dtype=torch.float64)
    for sequence in itertools.product(range(3), repeat=5):
        padded = (3, 3, *sequence)
        expected[sequence[2:]] += np.prod([p[padded[i : i + 3]] for i in range(5)])
    counts = (tokens[:, 2:] @ torch.tensor([9, 3, 1])).bincount(minlength=27)
    assert stats.chisquare(counts, expected.flatten() * len(tokens)).pvalue > 1e-3


def test_the_bounded_rule_moves_a_token_and_stays_within_delta():
    tokens = markov(torch.arange(60_000), 3, lk.BoundedTV(OTHERS, 0.3))
    distances = []
    for first in range(3):
        seconds = tokens[tokens[:, 0] == first, 1]
        shares = seconds.bincount(minlength=3) / len(seconds)
        distances.append(float((shares - TABLE[3, first].softmax(0)).abs().sum() / 2))
    assert 0.05 < max(distances) <= 0.3


def audit(spec, model, first):
    ids = torch.cat([PROMPTS, spec.tokens.repeat(2, 1)], 1)
    cond, uncond = model.uncached(ids)[:, first : first + ids.shape[1] - 2].chunk(2)
    spec.audit(cond, uncond_logits=uncond)


@pytest.mark.parametrize(
    "mistake", ["mask overwritten", "no compaction", "conditional rows compacted", "boolean mask"]
)
@pytest.mark.parametrize("first", [1, 2], ids=["from the prompt's row", "from the first token's"])
def test_the_audit_names_the_first_wrong_token(mistake, first):
    model = Toy()
    options = {"length": 70, "row": 5, "nodes": 32, "seeds": [5, 6]} | GUIDED
    right, _ = speculate(model, "mask", **options)
    audit(right, model, first)
    wrong, _ = speculate(model, "mask", mistake=mistake, **options)
    with pytest.raises(ValueError, match=r"(?s)position \d+ of request.*Likely causes") as error:
        audit(wrong, model, first)
    words = str(error.value).split()
    position, request = int(words[4]), int(words[7])
    assert (wrong.tokens != right.tokens)[request, : position + 1].any()


@pytest.mark.parametrize("filters", [{"top_k": 3}, {"top_p": 0.6}, {"top_k": 0}])
def test_the_audit_allows_for_rounding(filters):
    model = Toy()
    prompts = torch.cat([PROMPTS[:2].repeat(20, 1), PROMPTS[2:].repeat(20, 1)])
    options = {"length": 70, "seeds": range(40), "cfg_scale": 7.5, "temperature": 4} | filters
    spec, _ = speculate(model, "chain", prompts, **options)
    logits = model.uncached(torch.cat([prompts, spec.tokens.repeat(2, 1)], 1))[:, 1:-1]
    cond, uncond = logits.bfloat16().chunk(2)
    spec.audit(cond, uncond_logits=uncond)
    spec.audit(cond.float(), uncond_logits=uncond.float())
    settings = {"uncond_logits": uncond, "cfg_scale": 7.5, "temperature": 4} | filters
    positions = torch.arange(70).expand(40, -1)
    rounded, _ = lk.noisy_top_k(cond, torch.arange(40), positions, 1, **settings)
    assert (rounded[..., 0] != spec.tokens).any()


@pytest.mark.parametrize("rounding", [-0.015, 0.015], ids=["cuts a token", "keeps a token"])
def test_the_audit_allows_for_rounding_of_the_mass_before_the_top_p_cut(rounding):
    """Token 0 holds top_p itself, so rounding decides on token 1, far as that is from token 2."""
    logits = torch.tensor([0.6, 0.3, 0.09, 0.01]).log().expand(2, 40, 4)
    error = torch.tensor([rounding, 0, 0, 0])
    settings = {"top_p": torch.tensor([0.6, 0.95]), "temperature": torch.tensor([1.0, 0.0])}
    spec = lk.Speculator(logits[:, 0] - error, length=40, seeds=[0, 1], nodes=1, **settings)
    for _ in spec:
        spec.accept(logits[:, :1] - error)
    assert spec.tokens[0].any() == (rounding > 0)
    spec.audit(logits + error)
    with pytest.raises(ValueError, match="request 0"):
        spec.audit(logits + 100 * error)


def test_a_fault_raises_and_leaves_the_step_open():
    spec = lk.Speculator(torch.zeros(2, 5), length=6, seeds=[0, 1], nodes=3)
    with pytest.raises(RuntimeError, match="no step awaits"):
        spec.accept(torch.zeros(2, 3, 5))
    next(spec)
    logits = torch.zeros(2, 3, 5)
    logits[1, 0, 2] = torch.nan
    with pytest.raises(ValueError, match="request 1 has status BAD_LOGITS"):
        spec.accept(logits)
    with pytest.raises(ValueError, match=r"logits must have shape \[2, 3, 5\]"):
        spec.accept(torch.zeros(2, 1, 5))
    with pytest.raises(ValueError, match="every pass or for none"):
        spec.accept(logits, uncond_logits=logits)
    with pytest.raises(RuntimeError, match="not answered"):
        next(spec)
    assert spec.tokens.shape == (2, 1) and spec.steps == 1
    spec.accept(torch.zeros(2, 3, 5, requires_grad=True))
    assert spec.steps == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": lk.Lantern(OTHERS, 0.1)}, "needs chosen drafts"),
        ({"rule": lk.BoundedTV(OTHERS, 0.1), "token_range": (4, 9)}, "offset"),
        ({"rule": lk.LanternPP(OTHERS, 2), "token_range": (1, 4)}, "offset"),
        ({"seeds": 0}, "seeds must be a list"),
        ({"seeds": [0, 1]}, "one for each"),
        ({"forced": [1]}, "forced must have 4"),
        ({"nodes": 257}, "nodes"),
        ({"length": 0}, "length"),
        ({"row": 0}, "row"),
        ({"cfg_scale": 2}, "uncond_logits"),
        ({"backend": "tpu"}, "backend"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lk.Speculator(torch.zeros(1, 9), **{"length": 4, "seeds": [0]} | options)


def test_the_mask_hides_padding_and_other_branches():
    step = lk.Step(torch.zeros(1, 3, dtype=torch.int64), 1, torch.tensor([[-1, 0, 0]]))
    mask = step.mask(torch.tensor([[0, 1], [1, 1]]), slots=7, dtype=torch.float16)
    rows = [[1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0]]
    assert (mask == 0).tolist() == [[[[first, *row] for row in rows]] for first in (0, 1)]
    assert mask.min() == torch.finfo(torch.float16).min and step.mask(2).shape == (1, 1, 3, 6)


@pytest.mark.parametrize("rule", [lk.Exact(), lk.BoundedTV(OTHERS, 0.1)], ids=["recall", "jacobi"])
def test_the_check_on_a_gpu_covers_each_operation_that_runs(rule, monkeypatch):
    ran, choose = [], backends.choose
    monkeypatch.setattr(
        backends, "choose", lambda name, *rest: (ran.append(name), choose(name, *rest))[1]
    )
    markov([0], 5, rule)
    used = set(ran)
    spec = lk.Speculator(torch.zeros(1, 3), length=5, seeds=[0], rule=rule)
    ran.clear()
    spec._method.check_kernels(torch.float32)
    assert len(used) > 2 and used <= set(ran) and "tree_attention" not in ran


def test_a_loop_may_leave_inference_mode():
    with torch.inference_mode():
        spec = lk.Speculator(torch.zeros(1, 3), length=5, seeds=[0])
    for step in spec:
        spec.accept(torch.zeros(1, step.tokens.shape[1], 3))
    assert spec.tokens[0].tolist() == [np.argmax(gumbel(0, i, 3)) for i in range(5)]
