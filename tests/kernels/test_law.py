"""What the rules promise about the emitted token, and proof that these checks can fail."""

import itertools

import pytest
import torch
from scipy import stats

import lantern_kernels as lk
from support.cases import make_rule

# The drafter favours three unlikely tokens, each with neighbors of its own to pool.
P = torch.tensor([0.02] * 3 + [0.03, 0.04, 0.05] * 5 + [0.04, 0.1, 0.2])
Q = torch.tensor([0.2, 0.35, 0.27] + [0.01] * 18)
V = len(P)
NEIGHBORS = (torch.arange(V)[:, None] + 3 * torch.arange(1, 7)) % V


DRAWS = 100_000
# Interpreted or emulated kernels are too slow for so many draws, and fewer would pass anything. On
# every back end, the test of thresholds pins the same law exactly.
full_speed = pytest.mark.parametrize(
    "backend",
    ["reference", "cpu", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("triton", "cuda"))],
    indirect=True,
)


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
@full_speed
def test_exact_emits_p(kind, backend, device):
    assert follows(emitted(DRAWS, kind, backend, device), P)


@pytest.mark.parametrize("kind", ["chosen", "sampled"])
@full_speed
def test_bounded_tv_stays_within_delta(kind, backend, device):
    rule = lk.BoundedTV(NEIGHBORS.to(device), 0.25)
    assert within(emitted(DRAWS, kind, backend, device, rule), 0.25)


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


@full_speed
def test_a_chosen_draft_of_the_likeliest_token(backend, device):
    torch.manual_seed(1)
    p = torch.tensor([0.5, 0.25, 0.25])
    tokens = torch.zeros(DRAWS, 2, dtype=torch.int64, device=device)
    out = lk.verify(p.log().to(device).expand(DRAWS, 2, 3), tokens, backend=backend)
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


# By hand, for the chosen drafts 0, 1 and 2, whose nearest neighbors hold 0.03, 0.04 and 0.05 each.
# Under BoundedTV draft 0 pools 0.19. At a delta of 0.315 that leaves 0.125 for three of draft 1's
# neighbors, and a budget not divided by the reach of 0.79 would hold only two.
THRESHOLDS = [
    ("exact", 0, [0.02, 0.02 / 0.98, 0.02 / 0.96], None),
    ("bounded", 0.2, [0.21, 0.02 / 0.79, 0.02 / 0.77], 0.19),
    ("bounded", 0.315, [0.21, 0.14 / 0.79, 0.02 / 0.65], 0.31),
    ("lantern", 0.2, [0.21, 0.14 / 0.79, 0.12 / 0.65], None),
    ("lantern++", 4.2, [0.08, 0.06 / 0.92, 0.07 / 0.86], None),
]


@pytest.mark.parametrize(("rule", "value", "chances", "spent"), THRESHOLDS)
def test_each_sibling_passes_exactly_as_often_as_it_should(
    rule, value, chances, spent, backend, device
):
    """A uniform just below a sibling's chance accepts it, and one just above does not."""
    uniforms = torch.full((6, 4), 0.999)
    for child, chance in enumerate(chances):
        uniforms[2 * child : 2 * child + 2, child + 1] = torch.tensor(
            [chance - 1e-4, chance + 1e-4]
        )
    out = lk.verify(
        P.log().to(device).expand(6, 4, V),
        torch.tensor([0, 0, 1, 2], device=device).expand(6, 4),
        lk.Tree([-1, 0, 0, 0]),
        rule=make_rule(rule, NEIGHBORS.to(device), value),
        uniforms=uniforms.to(device),
        backend=backend,
    )
    assert out.nodes[:, 1].tolist() == [1, -1, 2, -1, 3, -1]
    if spent is not None:
        assert out.spent[:, 0].tolist() == pytest.approx([spent] * 6, abs=1e-5)


def test_spent_is_the_total_variation():
    counts = emitted(DRAWS, "chosen", "cpu", "cpu", lk.BoundedTV(NEIGHBORS, 0.315))
    assert distance(counts) == pytest.approx(0.31, abs=0.01)
