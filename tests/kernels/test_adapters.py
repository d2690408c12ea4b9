import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from transformers import (
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import lantern_kernels as lk
from lantern_kernels.adapters import eagle, sglang
from lantern_kernels.adapters.transformers import speculative_sampling

PATHS = torch.tensor([[0, 1, 3], [0, 1, 4], [0, 2, -1]])  # EAGLE's retrieve_indices
RING = (np.arange(6)[:, None] + np.arange(1, 6)).astype(np.uint16) % 6
P = torch.tensor([0.05, 0.3, 0.1, 0.25, 0.2, 0.1])


def path_major(logits, tokens, padding=-1):
    return logits[PATHS], torch.tensor([*tokens, padding])[PATHS]


def follows(tokens, p):
    counts, p = torch.tensor(tokens).bincount(minlength=len(p)), p.double()
    assert not counts[p == 0].any()
    return stats.chisquare(counts[p > 0], p[p > 0] / p.sum() * len(tokens)).pvalue > 1e-3


def first_token(candidates, best, length, sample_p):
    return int(candidates[best, 1] if length else sample_p.multinomial(1))


@pytest.mark.parametrize(
    ("argmaxes", "best", "length"),
    [([1, 4, 0, 0, 5], 1, 2), ([2, 0, 0, 0, 0], 2, 1), ([5] * 5, 0, 0)],
)
def test_greedy(argmaxes, best, length, device):
    logits, candidates = path_major(torch.eye(6)[argmaxes], [5, 1, 2, 3, 4])
    found = eagle.evaluate_posterior(logits.to(device), candidates.to(device), None)
    assert (found[0].item(), found[1].item()) == (best, length)
    assert torch.equal(found[2].cpu(), logits[best, length])


def test_medusas_padding_is_never_accepted():
    logits, candidates = path_major(torch.eye(6)[[2, 0, 0, 0, 0]], [5, 1, 2, 3, 4], padding=0)
    assert eagle.evaluate_posterior(logits, candidates, None)[1] == 2
    assert eagle.evaluate_posterior(logits, candidates, None, retrieve_indices=PATHS)[1] == 1


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [TemperatureLogitsWarper(0.7), TopKLogitsWarper(3), TopPLogitsWarper(0.75)],
        [TemperatureLogitsWarper(1.2), TopPLogitsWarper(0.6), TopKLogitsWarper(3)],  # EAGLE's order
        [lambda _, scores: scores.flip(-1)],
    ],
)
def test_sampling_follows_the_processor(steps):
    torch.manual_seed(0)
    processor = LogitsProcessorList(steps)
    logits, candidates = path_major(P.log().expand(5, 6), [5, 1, 2, 3, 4])
    draws = [eagle.evaluate_posterior(logits, candidates, processor) for _ in range(300)]
    expected = processor(None, P.log()[None])[0].softmax(0)
    assert follows([first_token(candidates, *draw) for draw in draws], expected)


@pytest.mark.parametrize(
    "steps", [[TopKLogitsWarper(1)], [TopPLogitsWarper(0.1), TopKLogitsWarper(5)]]
)
def test_a_cut_draft_may_pool_and_a_masked_one_may_not(steps):
    logits, candidates, rule = (
        P.log().expand(1, 2, 6),
        torch.tensor([[5, 0]]),
        eagle.lantern_rule(RING, 1, 1),
    )
    assert eagle.evaluate_posterior(logits, candidates, steps, rule=rule)[1] == 1
    grammar = [lambda _, scores: scores.index_fill(1, torch.tensor([0]), -torch.inf), *steps]
    assert eagle.evaluate_posterior(logits, candidates, grammar, rule=rule)[1] == 0


def test_flags_above_one_are_a_ratio():
    mass = [
        lk.aggregate(P, torch.tensor([2]), eagle.lantern_rule(RING, 2, d))[0].item()
        for d in (0.3, 3, 9)
    ]
    assert mass == pytest.approx([0.35, 0.1, 0.55])


def test_the_static_tree_follows_p_whatever_the_order_of_its_paths():
    torch.manual_seed(0)
    q, paths, tokens = torch.tensor([0.55, 0.02, 0.3, 0.03, 0.02, 0.08]), PATHS.flip(0), []
    p_indices, b_indices = [[0, 0, 0]] * 3, [[[], [1], []], [[], [], [3]], [[], [], []]]
    for _ in range(600):
        drafts = torch.cat(
            [torch.tensor([5]), q.multinomial(2), q.multinomial(2), torch.tensor([-1])]
        )
        draw = eagle.evaluate_posterior_v1(
            P.log().expand(3, 3, 6),
            drafts[paths],
            [],
            None,
            [q[None]] * 2,
            p_indices,
            None,
            b_indices,
        )
        tokens.append(first_token(drafts[paths], *draw))
    assert follows(tokens, P)


def test_a_fault_raises():
    with pytest.raises(ValueError, match="BAD_LOGITS"):
        eagle.evaluate_posterior(torch.full((1, 2, 6), torch.nan), torch.tensor([[0, 1]]), None)


def test_sglang_against_a_walk_of_its_lists(device):
    torch.manual_seed(0)
    batch, first, after = 40, [1, 4, 5, -1, -1, -1, -1], [-1, 2, 3, -1, -1, -1, -1]  # 6 is unlinked
    logits, candidates = (
        torch.randn(batch * 7, 4),
        torch.rand(batch, 2, 4).argsort(2).flatten(1)[:, :7],
    )
    places = torch.arange(batch * 7).view(batch, 7)
    outputs = [
        torch.full(s, -9, dtype=torch.int32, device=device)
        for s in ([batch * 7], [batch, 3], [batch])
    ]
    inputs = candidates, places, *(torch.tensor([x] * batch) for x in (first, after)), logits
    sglang.verify_tree(*outputs, *(x.to(device) for x in inputs), temperature=0)

    predicts = [-9] * (batch * 7)
    for b in range(batch):
        path, child = [], 0
        while child != -1:
            path.append(7 * b + child)
            predicts[path[-1]] = int(logits[path[-1]].argmax())
            child = first[child]
            while child != -1 and candidates[b, child] != predicts[path[-1]]:
                child = after[child]
        assert outputs[1][b].tolist() == path + [-1] * (3 - len(path))
        assert outputs[2][b] == len(path) - 1
    assert outputs[0].tolist() == predicts
    assert set(outputs[2].tolist()) == {0, 1, 2}


def test_transformers_step_follows_p():
    torch.manual_seed(0)
    q, tokens = P.flip(0), []
    for _ in range(300):
        ids = torch.cat([torch.tensor([4, 4]), q.multinomial(2, True)])[None]
        new, matches = speculative_sampling(
            ids, q.log().expand(1, 2, 6), 2, P.log().expand(1, 3, 6)
        )
        assert new[0, :-1].tolist() == ids[0, 2 : 2 + matches].tolist()
        tokens.append(int(new[0, 0]))
    assert follows(tokens, P)


def test_inside_assisted_generation(monkeypatch):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=5, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5
    )
    config.bos_token_id = config.eos_token_id = None
    target, drafter = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))
    calls = []

    def counting(*args, **options):
        calls.append(1)
        return speculative_sampling(*args, **options)

    monkeypatch.setattr("transformers.generation.utils._speculative_sampling", counting)
    options = {"inputs": torch.tensor([[1, 2]]), "max_new_tokens": 12}
    found = target.generate(**options, assistant_model=drafter, do_sample=True, top_k=1)
    assert calls and torch.equal(found, target.generate(**options, do_sample=False))
