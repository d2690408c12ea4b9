import functools

import pytest
import torch
import transformers

import lantern_kernels as lk
from lantern_kernels.adapters import transformers as adapter
from lantern_kernels.adapters.transformers import speculative_sampling
from support.hosts import P, follows

ROWS = torch.eye(6).log()[None]  # row n allows only token n


def test_each_position_follows_its_own_p():
    torch.manual_seed(0)
    p, q = torch.stack([P, P.roll(1), P.roll(2)]), torch.stack([P.roll(2), P.flip(0)])
    found = [[], [], []]
    for _ in range(900):
        ids = torch.cat([torch.tensor([4, 4]), q.multinomial(1)[:, 0]])[None]
        new, matches = speculative_sampling(ids, q.log()[None] + 5, 2, p.log()[None])
        assert new[0, :-1].tolist() == ids[0, 2 : 2 + matches].tolist()
        for tokens, token in zip(found, new[0].tolist(), strict=False):
            tokens.append(token)
    assert all(map(follows, found, p))
    assert len(found[1]) / 900 == pytest.approx(torch.minimum(p[0], q[0]).sum().item(), abs=0.04)


@pytest.mark.parametrize("drafts", [0, 2])
def test_the_unset_row_is_never_read(drafts, backend, device, monkeypatch):
    def poisoned(*args, draft_probs, **options):
        draft_probs[:, -1] = torch.nan
        return lk.verify(*args, draft_probs=draft_probs, backend=backend, **options)

    monkeypatch.setattr(adapter, "verify", poisoned)
    ids, rows = torch.arange(-1, drafts, device=device)[None], ROWS[:, : drafts + 1].to(device)
    new, matches = speculative_sampling(ids, rows[:, :-1].requires_grad_(), drafts, rows)
    assert (new.tolist(), matches) == ([list(range(drafts + 1))], drafts)


@pytest.mark.parametrize(("ids", "expected"), [([0, 1], [0, 1]), ([0, 5], [0, 1]), ([5, 5], [0])])
def test_no_token_follows_drafts_that_end_the_sequence(ids, expected):
    new, matches = speculative_sampling(torch.tensor([ids]), None, 2, ROWS[:, :3], True)
    assert (new.tolist(), matches) == ([expected], len(expected) - 1)


def test_a_rule_relaxes_a_direct_greedy_call():
    inputs = torch.tensor([[3]]), None, 1, P.log().expand(1, 2, 6)
    assert speculative_sampling(*inputs, do_sample=False)[0].tolist() == [[1]]
    rule = lk.Lantern(torch.full((6, 1), 2), 0.2)
    assert speculative_sampling(*inputs, do_sample=False, rule=rule)[0].tolist() == [[3, 1]]


def test_logits_that_are_negated_lazily():
    rows = torch.complex(torch.zeros(1, 3, 6), -ROWS[:, :3]).conj().imag
    new, matches = speculative_sampling(torch.tensor([[0, 1]]), rows[:, :2], 2, rows)
    assert (new.tolist(), matches) == ([[0, 1, 2]], 2)


def test_refusals():
    call = functools.partial(speculative_sampling, torch.tensor([[0, 1]]), new_logits=ROWS[:, :3])
    with pytest.raises(ValueError, match="assistant_ensemble_weight"):
        call(ROWS[:, :2], 2, assistant_ensemble_weight=0.5)
    with pytest.raises(ValueError, match="candidate_logits"):
        call(ROWS[:, :2, :5], 2)


@pytest.mark.parametrize(
    ("assisted", "do_sample", "called"),
    [(True, True, True), (True, False, False), (False, True, False)],
)
def test_when_generate_calls_the_adapter(assisted, do_sample, called, monkeypatch):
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
    generate = functools.partial(target.generate, torch.tensor([[1, 2]]), max_new_tokens=12)
    drafts = {"assistant_model": drafter} if assisted else {"prompt_lookup_num_tokens": 3}
    found = generate(**drafts, do_sample=do_sample, top_k=1 if do_sample else None)
    assert bool(calls) == called
    assert torch.equal(found, generate(do_sample=False))


@pytest.mark.parametrize("width", [5, 1001])
def test_lazy_softmaxes_on_a_cpu_give_the_references_tokens(width):
    lengths = set()
    for seed in range(40):
        torch.manual_seed(seed)
        logits = 3 * torch.randn(1, 5, width)
        drafts = logits[:, :4] + 0.7 * torch.randn(1, 4, width) + 500
        drafts[..., 1] = -torch.inf
        ids, state = drafts[0].softmax(1).multinomial(1).T, torch.get_rng_state()
        found, _ = lk.adapters.transformers.speculative_sampling(ids, drafts, 4, logits)
        torch.set_rng_state(state)
        q, tokens = torch.cat([drafts.softmax(2), logits[:, :1]], 1), ids.repeat(1, 2)[:, 3:]
        assert (
            found.tolist() == lk.verify(logits, tokens, draft_probs=q, backend="reference").tolist()
        )
        lengths.add(found.shape[1])
    assert lengths == {1, 2, 3, 4, 5}
    for bad in (torch.nan, torch.inf):
        drafts[0, 0, 0] = bad
        with pytest.raises(ValueError, match="BAD_LOGITS"):
            lk.adapters.transformers.speculative_sampling(ids, drafts, 4, logits)
