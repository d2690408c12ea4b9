"""What the rules promise about the emitted token, and proof that these checks can fail."""

import itertools

import pytest
import torch
from scipy import stats

import lantern_kernels as lk

# The drafter favours three unlikely tokens, each with neighbors of its own to pool.
P = torch.tensor([0.02] * 3 + [0.03, 0.04, 0.05] * 5 + [0.04, 0.1, 0.2])
Q = torch.tensor([0.2, 0.35, 0.27] + [0.01] * 18)
V = len(P)
NEIGHBORS = (torch.arange(V)[:, None] + 3 * torch.arange(1, 7)) % V


@pytest.fixture
def draws(backend, device):
    if device.type == "cuda" or backend == "reference":
        return 200_000
    return 1000 if backend == "cuda" else 60  # emulated or interpreted


def emitted(draws, kind, backend, device, rule=None, *, sort=False):
    """Counts of the first token after a root with three children."""
    torch.manual_seed(0)
    sampled = Q.expand(draws, V).multinomial(3)
    if sort:
        sampled = sampled.sort().values
    children = sampled if kind == "sampled" else torch.tensor([0, 1, 2]).expand(draws, 3)
    out = lk.verify(
        P.log().to(device).expand(draws, 4, V),
        torch.nn.functional.pad(children, (1, 0)).to(device),
        lk.Tree([-1, 0, 0, 0]),
        rule=rule or lk.Exact(),
        draft_probs=Q.to(device).expand(draws, 4, V) if kind == "sampled" else None,
        uniforms=torch.rand(draws, 4).to(device),
        backend=backend,
    )
    return out.tokens[:, 0].cpu().bincount(minlength=V).double()


def follows(counts, p):
    return stats.chisquare(counts, p.double() / p.double().sum() * counts.sum()).pvalue > 1e-3


def distance(counts):
    return (counts / counts.sum() - P).abs().sum().item() / 2


def within(counts, delta):
    return distance(counts) <= delta + 2 * counts.sum().item() ** -0.5  # four standard errors


@pytest.mark.parametrize("kind", ["chosen", "sampled"])
def test_exact_emits_p(kind, draws, backend, device):
    assert follows(emitted(draws, kind, backend, device), P)


@pytest.mark.parametrize("kind", ["chosen", "sampled"])
def test_bounded_tv_stays_within_delta(kind, draws, backend, device):
    rule = lk.BoundedTV(NEIGHBORS.to(device), 0.25)
    assert within(emitted(draws, kind, backend, device, rule), 0.25)


@pytest.mark.parametrize("kind", ["chosen", "sampled"])
def test_the_checks_catch_a_rule_that_gives_each_sibling_the_whole_budget(kind):
    counts = emitted(20_000, kind, "reference", "cpu", lk.Lantern(NEIGHBORS, 0.25))
    assert not follows(counts, P)
    assert not within(counts, 0.25)


def test_the_check_catches_siblings_sorted_after_sampling():
    assert not follows(emitted(20_000, "sampled", "reference", "cpu", sort=True), P)


@pytest.mark.parametrize("kind", ["chosen", "sampled"])
@pytest.mark.parametrize("delta", [0.15, 0.4])
def test_bounded_tv_spends_some_of_its_budget(kind, delta):
    counts = emitted(100_000, kind, "reference", "cpu", lk.BoundedTV(NEIGHBORS, delta))
    assert within(counts, delta)
    assert not follows(counts, P)


def test_a_chosen_draft_of_the_likeliest_token(draws, backend, device):
    torch.manual_seed(1)
    p = torch.tensor([0.5, 0.25, 0.25])
    tokens = torch.zeros(draws, 2, dtype=torch.int64, device=device)
    out = lk.verify(p.log().to(device).expand(draws, 2, 3), tokens, backend=backend)
    assert follows(out.tokens[:, 0].cpu().bincount().double(), p)


def test_a_path_follows_the_joint_law():
    """Two tokens of a Markov chain, through a two-level tree of sampled drafts."""
    torch.manual_seed(2)
    draws, parents = 100_000, [-1, 0, 0, 1, 1, 2]
    target, drafter = torch.randn(2, 4, 4).softmax(-1)
    tokens = torch.zeros(draws, 6, dtype=torch.int64)
    for node, children in ((0, [1, 2]), (1, [3, 4]), (2, [5])):
        tokens[:, children] = lk.sample(drafter[tokens[:, node]], torch.rand(draws, len(children)))
    out = lk.verify(target.log()[tokens], tokens, lk.Tree(parents), draft_probs=drafter[tokens])
    first = out.tokens[:, 0]
    second = torch.where(out.length > 1, out.tokens[:, 1], target[first].multinomial(1)[:, 0])
    joint = torch.tensor(
        [target[0, a] * target[a, b] for a, b in itertools.product(range(4), repeat=2)]
    )
    assert follows((4 * first + second).bincount(minlength=16).double(), joint)
