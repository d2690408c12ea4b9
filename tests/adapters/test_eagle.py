import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import lantern_kernels as lk
from lantern_kernels.adapters import eagle
from support.hosts import P, follows, recorded

PATHS = torch.tensor([[0, 1, 3], [0, 1, 4], [0, 2, -1]])  # EAGLE's retrieve_indices
RING = (np.arange(6)[:, None] + np.arange(1, 6)).astype(np.uint16) % 6
RECORDED = recorded("eagle")
NEIGHBORS = RECORDED.pop("table")["neighbors"]


class InterleavedTopKLogitsWarper:
    """The name, attribute and call of the top-k warper in LANTERN's Lumina loop."""

    def __init__(self, image_top_k):
        self.image_top_k = image_top_k

    def __call__(self, scores):
        return TopKLogitsWarper(self.image_top_k)(None, scores)


def path_major(logits, tokens, padding=-1):
    return logits[PATHS], torch.tensor([*tokens, padding])[PATHS]


def fix_uniforms(monkeypatch, value):
    monkeypatch.setattr(
        torch, "rand", lambda *shape, **options: torch.full(shape, value, **options)
    )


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
    "steps",
    [
        [TopKLogitsWarper(1)],
        [TopPLogitsWarper(0.1), TopKLogitsWarper(5)],
        [InterleavedTopKLogitsWarper(1), InterleavedTopKLogitsWarper(5)],
    ],
)
def test_a_cut_draft_may_pool_and_a_masked_one_may_not(steps):
    logits, candidates, rule = (
        P.log().expand(1, 2, 6),
        torch.tensor([[5, 0]]),
        eagle.lantern_rule(RING, 1, 1),
    )
    assert eagle.evaluate_posterior(logits, candidates, steps, rule=rule)[1] == 1
    for mask in (-torch.inf, -1e9):
        grammar = [lambda _, scores, mask=mask: scores.index_fill(1, torch.tensor([0]), mask)]
        for processor in (grammar + steps, steps + grammar):
            assert eagle.evaluate_posterior(logits, candidates, processor, rule=rule)[1] == 0


@pytest.mark.parametrize("temperature", [1e-4, 1e4])
def test_a_later_temperature_neither_masks_nor_revives_a_cut_draft(temperature, monkeypatch):
    fix_uniforms(monkeypatch, 0.0)
    steps = [TopKLogitsWarper(2), TemperatureLogitsWarper(temperature)]
    inputs = P.log().expand(1, 2, 6), torch.tensor([[5, 0]]), steps
    assert eagle.evaluate_posterior(*inputs)[1] == 0
    assert eagle.evaluate_posterior(*inputs, rule=eagle.lantern_rule(RING, 1, 1))[1] == 1


def test_anoles_table_without_its_offset_is_refused():
    table = np.zeros((8192, 1), np.uint16)
    inputs = torch.zeros(1, 2, 65_536), torch.tensor([[5, 9]]), None
    with pytest.raises(ValueError, match="offset=4"):
        eagle.evaluate_posterior(*inputs, rule=eagle.lantern_rule(table, 1, 0.1))
    rule = eagle.lantern_rule(table, 1, 0.1, offset=4)
    assert eagle.evaluate_posterior(*inputs, rule=rule)[1] == 1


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_dtypes_lowest_value_stays_a_mask_through_a_processor(dtype):
    logits = P.log().to(dtype).index_fill(0, torch.tensor([0]), torch.finfo(dtype).min)
    inputs = logits.expand(1, 2, 6), torch.tensor([[5, 0]]), [lambda _, scores: scores]
    assert eagle.evaluate_posterior(*inputs, rule=eagle.lantern_rule(RING, 5, 1))[1] == 0


@pytest.mark.parametrize("warper", [InterleavedTopKLogitsWarper(3), [TopKLogitsWarper(3)]])
@pytest.mark.parametrize(("uniform", "accepted"), [(0.299, 1), (0.301, 0)])
def test_a_draft_that_luminas_top_k_cuts_passes_on_its_pool(warper, uniform, accepted, monkeypatch):
    fix_uniforms(monkeypatch, uniform)
    logits = torch.tensor([0, 0, 0, 0, 0.1, 0.3, 0.35, 0.35]).log()  # the image's ids start at 4
    rule = eagle.lantern_rule(np.array([[1, 2, 3]] * 4, np.uint16), 2, 0.4, offset=4)
    inputs = logits.expand(1, 2, 8), torch.tensor([[7, 4]]), warper
    assert eagle.evaluate_posterior(*inputs, rule=rule)[1] == accepted


def hosts_settings(case):
    """The processor and the rule that the host ran with."""
    lumina, relaxed = "lumina" in case, "lantern" in case
    rule = lk.Exact()
    if relaxed:
        rule = eagle.lantern_rule(NEIGHBORS, 5, 3 if "static" in case else 0.3, offset=4 * lumina)
    if "greedy" in case:
        return None, rule
    if "eagle" in case:
        return [TemperatureLogitsWarper(0.8), TopPLogitsWarper(0.9), TopKLogitsWarper(6)], rule
    if lumina:
        return InterleavedTopKLogitsWarper(4), rule
    return [TopKLogitsWarper(20 if relaxed else 12)], rule


@pytest.mark.parametrize("case", RECORDED)
def test_a_step_of_the_hosts_loop(case, monkeypatch):
    step, (processor, rule) = RECORDED[case], hosts_settings(case)

    def whole(rows, fill):  # Lumina's record keeps only the columns that matter
        if "columns" not in step:
            return rows
        blank = torch.full((*rows.shape[:-1], 8832), fill)
        return blank.index_copy(-1, step["columns"].long(), rows)

    fix_uniforms(monkeypatch, step["uniform"].item())
    inputs = whole(step["logits"], -torch.inf), step["candidates"], processor
    if "static" in case:
        op = [whole(step[name], 0.0) for name in sorted(step) if name.startswith("op")]
        elders = [[range(count) for count in path] for path in step["elders"].tolist()]
        tree = None, op, step["p_indices"].tolist(), None, elders
        best, length, sample_p = eagle.evaluate_posterior_v1(*inputs, *tree, rule=rule)
    else:
        best, length, sample_p = eagle.evaluate_posterior(*inputs, rule=rule)
    compared = 2 if "lantern" in case else 3  # LANTERN's code leaves another residual
    assert [best, length, sample_p.argmax()][:compared] == step["found"].tolist()[:compared]


@pytest.mark.parametrize(("row", "accepted"), [(0, 1), (1, 0)])
def test_p_indices_picks_the_drafters_row(row, accepted, monkeypatch):
    fix_uniforms(monkeypatch, 0.5)  # the draft has p = 0.3, and q = 0.3 or 1
    inputs = P.log().expand(1, 2, 6), torch.tensor([[5, 1]]), []
    tree = None, [torch.stack([P, torch.eye(6)[1]])], [[0, row]], None, [[[], []]]
    assert eagle.evaluate_posterior_v1(*inputs, *tree)[1] == accepted


@pytest.mark.parametrize(
    "warper", [TopPLogitsWarper(0.1, min_tokens_to_keep=2), TopKLogitsWarper(1, filter_value=-1.5)]
)
def test_a_warper_that_verify_cannot_express_is_run(warper, monkeypatch):
    fix_uniforms(monkeypatch, 0.1)  # plain top-p or top-k would leave the draft nothing
    assert eagle.evaluate_posterior(P.log().expand(1, 2, 6), torch.tensor([[5, 3]]), warper)[1] == 1
