"""`noisy_top_k` and `verify_with_noise`, against a float64 loop and by the law of their draws."""

import random

import numpy as np
import pytest
import torch
from scipy import stats

import lantern_kernels as lk
from lantern_kernels import noisy_top_k, verify_with_noise
from lantern_kernels.reference import noise as reference_noise
from lantern_kernels.reference.distribution import Filters, truncate
from lantern_kernels.reference.noise import from_bits
from support import noise
from support.cases import float64, random_case, results, scatter
from support.oracle import Unsound

SEEDS = torch.tensor([0, -5, 2**40 + 3])
POSITION = torch.tensor([0, 17, 2**32 - 2])


def oracle(case, b):
    settings = {k: v[b].item() if torch.is_tensor(v) else v for k, v in case.settings.items()}
    made = noise.NoisyOracle(token_range=case.token_range, **settings)
    made.seed, made.position = SEEDS[b].item(), POSITION[b].item()
    return made


def options(case, place):
    given = case.settings | {"uncond_logits": case.uncond_logits, "token_range": case.token_range}
    return {name: place(x) if torch.is_tensor(x) else x for name, x in given.items()}


def check_row(case, b, row, position, tokens, scores):
    """Returns whether the row was clear enough to compare."""
    loop, k = oracle(case, b), len(tokens)
    rows = (None if x is None else float64(x[b, row]) for x in (case.logits, case.uncond_logits))
    try:
        expected = loop.best(loop.guided(*rows), position, k)
    except Unsound:
        expected = [-1] * k, [np.nan] * k
    if loop.margin > 1e-5:
        assert tokens.tolist() == expected[0]
        np.testing.assert_allclose(scores.cpu(), expected[1], rtol=1e-6, atol=3e-6)
    return loop.margin > 1e-5


def rounds(backend, device):
    return 4 if backend == "triton" and device.type == "cpu" else 16  # the interpreter is slow


def test_the_logarithms_hold_to_both_ends():
    torch.manual_seed(0)
    bits = torch.randint(2**32, (2, 33, 500)) >> torch.arange(33)[:, None]
    bits = torch.cat([bits, 2**32 - 1 - bits, bits * torch.tensor([0, 1])[:, None, None]], 1)
    found = from_bits(*bits.int())
    np.testing.assert_allclose(found, noise.from_bits(*bits.numpy()), rtol=2e-7, atol=3e-7)
    assert found.min() > -2.82 and 33.2 < found.max() < 33.3


def test_the_ceilings_hold_for_every_uniform():
    """The noise falls as the uniform rises, so the low word is 0."""
    high = torch.cat([torch.arange(2**16), torch.arange(2**16, 2**24, 128)])
    found = from_bits((high << 8).int(), torch.zeros_like(high).int())
    bits = high.float().view(torch.int32).float()
    ceiling = bits * reference_noise.CEILING_SLOPE + reference_noise.CEILING_AT_ZERO
    assert (ceiling - found.clamp(min=0)).min() > 3e-4
    assert found.max() < reference_noise.MOST_NOISE


def awkward_rows(width):
    """Rows on which a first guess at the k-th score is poor, or many scores tie."""
    ids = torch.arange(width)
    return torch.stack(
        [
            torch.zeros(width),
            ids * 1e-3,
            torch.where(ids % 256 == 3, 0, -torch.inf),  # one lane holds them all
            torch.where(ids % 256 < 4, torch.randn(width), -20),
            torch.where(ids == 9, 0, -1e9),  # rounding absorbs the noise
            torch.randn(width).mul(4).round(),
        ]
    )


@pytest.mark.parametrize(
    ("k", "options"), [(32, {}), (8, {"top_k": 700}), (5, {"temperature": 0}), (1, {"top_p": 0.9})]
)
def test_ruling_tokens_out_changes_no_bit(k, options, backend, device):
    width = 4099 if backend == "triton" and device.type == "cpu" else 16_383
    inputs = awkward_rows(width)[None], SEEDS[2:], torch.arange(6)[None]
    found = noisy_top_k(*(x.to(device) for x in inputs), k, backend=backend, **options)
    z = inputs[0]
    scores = z - z.amax(-1, keepdim=True)
    if options.get("temperature", 1):
        scores += reference_noise.gumbel(*inputs[1:], torch.arange(width))
        scores[
            truncate(z, Filters(1, 1, options.get("top_k", 0), options.get("top_p", 1))).isinf()
        ] = -torch.inf
    best = scores.sort(descending=True, stable=True)
    assert torch.equal(found[1].cpu(), best.values[..., :k])
    assert torch.equal(found[0].cpu(), best.indices.masked_fill(best.values.isinf(), -1)[..., :k])


def test_every_back_end_has_the_same_bits(backend, device):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 32), SEEDS, POSITION[:, None] + torch.tensor([0, 2])
    found = noisy_top_k(*(x.to(device) for x in inputs), 32, temperature=0.7, backend=backend)
    expected = noisy_top_k(*inputs, 32, temperature=0.7, backend="reference")
    assert torch.equal(found[0].cpu(), expected[0]) and torch.equal(found[1].cpu(), expected[1])


def test_the_best_tokens_are_the_float64_loops(backend, device):
    compared = []
    for seed in range(rounds(backend, device) // 2):
        case, rng = random_case(seed, nodes=2), random.Random(seed)
        positions, k = POSITION[:, None] + torch.tensor([3, 0]), rng.choice([1, 3, 8, 20])

        def place(x, rng=rng):
            return scatter(x.to(device), rng)

        inputs = map(place, (case.logits, SEEDS, positions))
        tokens, scores = noisy_top_k(*inputs, k, backend=backend, **options(case, place))
        for (b, row), at in np.ndenumerate(positions.numpy()):
            compared.append(check_row(case, b, row, int(at), tokens[b, row], scores[b, row]))
    assert np.mean(compared) > 0.9


@pytest.mark.parametrize(("vocabulary", "top_k"), [(16_384, 1000), (30_001, 9000), (524_288, 0)])
def test_long_rows(vocabulary, top_k, backend, device):
    case = random_case(1, batch=1, nodes=1, vocabulary=vocabulary)
    case.uncond_logits, case.settings = None, {"top_k": top_k}
    inputs = (x.to(device) for x in (case.logits, SEEDS[:1], POSITION[:1, None]))
    tokens, scores = noisy_top_k(*inputs, 8, backend=backend, **options(case, None))
    assert check_row(case, 0, 0, 0, tokens[0, 0], scores[0, 0])


@pytest.mark.parametrize("temperature", [0.0, 1e-30])
def test_ties(temperature, backend, device):
    """Without noise the lowest id wins. At any temperature above 0, the noise decides."""
    logits = torch.zeros(1, 1, 3000, device=device)
    logits[..., 7::3] = 1
    zero = torch.zeros(1, 1, dtype=torch.int32, device=device)
    tokens, _ = noisy_top_k(logits, zero[0], zero, 5, temperature=temperature, backend=backend)
    ranks = np.argsort(-noise.gumbel(0, 0, 3000)[7::3])[:5] if temperature else np.arange(5)
    assert tokens.flatten().tolist() == (7 + 3 * ranks).tolist()


def test_the_walk_is_the_float64_loops(backend, schedule, device):
    lengths = []
    for seed in range(rounds(backend, device)):
        rng = random.Random(seed)
        case, keep = random_case(seed, nodes=rng.choice([1, 4, 7])), 3 * (seed % 2)
        parents = case.parents.long().expand_as(case.tokens)
        positions = POSITION[:, None] + lk.Tree(parents, backend="reference").depth

        # Most drafts are the token that their parent will emit, so siblings repeat too.
        settings = options(case, lambda x: x)
        best = noisy_top_k(case.logits, SEEDS, positions, 1, backend="reference", **settings)[0]
        right = best[..., 0].gather(1, parents.clamp(min=0)).to(case.tokens.dtype)
        case.tokens = torch.where(torch.rand(right.shape) < 0.7, right, case.tokens)

        def place(x, rng=rng):
            return scatter(x.to(device), rng)

        verdict = verify_with_noise(
            *map(place, (case.logits, case.tokens, case.parents)), seeds=place(SEEDS),
            position=place(POSITION), keep=keep, backend=backend, **options(case, place),
        )  # fmt: skip
        assert verdict.top_tokens.shape == verdict.top_scores.shape == (*right.shape, keep)
        for b, found in enumerate(results(verdict)):
            loop, tokens, links = oracle(case, b), case.tokens[b].tolist(), parents[b].tolist()
            uncond = None if case.uncond_logits is None else float64(case.uncond_logits[b])
            expected = loop.verify(float64(case.logits[b]), tokens, links, None, uncond)
            if loop.margin > 1e-5:
                assert found == expected
                lengths.append(len(found[0]))
            live = {0}
            for n in range(len(tokens) if keep else 0):
                top = verdict.top_tokens[b, n], verdict.top_scores[b, n]
                if n == 0 or (links[n] in live and tokens[n] != -1):
                    live.add(n)
                    check_row(case, b, n, positions[b, n].item(), *top)
                else:
                    assert (top[0] == -1).all() and (top[1] == -torch.inf).all()
    assert len(lengths) > 2 * rounds(backend, device) and max(lengths) >= 3


@pytest.mark.parametrize("keep", [0, 2])
def test_a_fault_stays_in_its_request(keep, backend, schedule, device):
    logits = torch.tensor([0.0, 99, 0, 0]).repeat(7, 3, 1)
    tokens, parents = torch.tensor([[9, 1, 2], [-1, 0, 0]])[:, None].repeat(1, 7, 1)
    position, top_p = torch.zeros(7, dtype=torch.int64), torch.ones(7)
    logits[0, 2] = logits[1:, 1] = torch.nan  # off the path, and on it
    top_p[1], position[2], parents[1:4, 2], tokens[1:5, 2] = 0, -1, 2, 4
    logits[6, 0] = -torch.inf
    logits, tokens, parents, position, top_p = (
        x.to(device) for x in (logits, tokens, parents, position, top_p)
    )
    verdict = verify_with_noise(
        logits, tokens, parents, seeds=position, position=position, top_p=top_p, keep=keep,
        backend=backend,
    )  # fmt: skip
    assert results(verdict) == [([1, 1], [0, 1], 0, 0)] + [
        ([], [], 0, s) for s in (1, 1, 2, 3, 4, 4)
    ]
    assert (verdict.top_tokens[1:5] == -1).all() and (verdict.top_scores[1:5] == -torch.inf).all()
    assert verdict.top_scores[5, 1].isnan().all() and verdict.top_scores[5, 2].isfinite().all()
    with pytest.raises(ValueError, match="request 1 has status BAD_PARAMETER"):
        verdict.tolist()


def test_threads_may_split_a_request():
    torch.manual_seed(0)
    logits, tokens = torch.randn(2, 5, 20_000), torch.zeros(2, 5, dtype=torch.int64)
    options = {"seeds": SEEDS[:2], "position": POSITION[:2], "keep": 2, "top_k": 50}
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        found = verify_with_noise(logits, tokens, backend="cpu", **options)
    finally:
        torch.set_num_threads(threads)
    expected = verify_with_noise(logits, tokens, backend="reference", **options)
    assert torch.equal(found.top_scores, expected.top_scores)


def test_nothing_to_do(backend, device):
    for shape in [(0, 2), (2, 0)]:
        logits, index = (
            torch.zeros(*shape, 4, device=device),
            torch.zeros(shape, device=device).long(),
        )
        assert noisy_top_k(logits, index.sum(1), index, 3, backend=backend)[0].shape == (*shape, 3)
    each, logits = index.sum(0), logits.transpose(0, 1)
    verdict = verify_with_noise(logits, index.T, seeds=each, position=each, backend=backend)
    assert verdict.tolist() == []


def test_bad_rows_and_padding(backend, device):
    logits = torch.zeros(2, 3, 4, device=device)
    logits[0, 1:] = torch.inf
    positions = torch.tensor([[0, 0, -1]] * 2, device=device)
    temperature = torch.tensor([1.0, -1.0], device=device)
    tokens, scores = noisy_top_k(
        logits, positions[:, 0], positions, 1, temperature=temperature, backend=backend
    )
    assert tokens[0, 0] >= 0 and tokens.flatten()[1:].tolist() == [-1] * 5
    np.testing.assert_equal(
        scores.flatten()[1:].tolist(), [np.nan, -np.inf, np.nan, np.nan, -np.inf]
    )


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_the_two_best_are_draws_without_replacement(varied):
    """Every back end has these bits, so the law needs to be shown only once."""
    p, draws = torch.tensor([0.01, 0.04, 0.15, 0.3, 0.5]).double(), 40_000
    counting, fixed = torch.arange(draws), torch.full((draws,), 3)
    seeds, positions = (counting, fixed) if varied == "seeds" else (fixed, counting)
    logits = torch.cat([p.log().float() * 2, torch.tensor([-9.5])]).expand(draws, 1, -1)
    tokens = noisy_top_k(logits, seeds, positions[:, None], 2, temperature=2, top_k=5)[0][:, 0]
    differ = ~torch.eye(5, dtype=torch.bool)
    counts = (tokens[:, 0] * 5 + tokens[:, 1]).bincount(minlength=25).view(5, 5)[differ]
    law = (p[:, None] * p / (1 - p[:, None]))[differ]
    assert stats.chisquare(counts, law / law.sum() * draws).pvalue > 1e-3


def test_the_noise_is_gumbel_and_unrelated_to_its_neighbors_and_to_uniforms():
    index = torch.arange(2500)
    seeds, positions = index // 50, index % 50
    tokens, scores = noisy_top_k(torch.zeros(2500, 1, 32), seeds, positions[:, None], 32)
    values = torch.empty_like(scores).scatter(2, tokens, scores).view(50, 50, 32)
    assert stats.kstest(values.flatten(), "gumbel_r").pvalue > 1e-3
    for other in [*(values.roll(1, dim) for dim in range(3)), lk.uniforms(seeds, positions, 32)]:
        assert abs(stats.pearsonr(values.flatten(), other.flatten())[0]) < 0.012


def test_bad_arguments_are_named():
    logits, index = torch.zeros(2, 3, 4), torch.zeros(2, 3, dtype=torch.int64)
    each = index[:, 0]
    for name, call in {
        "seeds": lambda: noisy_top_k(logits, each.float(), index, 1),
        "positions": lambda: noisy_top_k(logits, each, each, 1),
        "k must": lambda: noisy_top_k(logits, each, index, 0),
        "position": lambda: verify_with_noise(logits, index, seeds=each, position=0),
        "keep": lambda: verify_with_noise(logits, index, seeds=each, position=each, keep=33),
    }.items():
        with pytest.raises((TypeError, ValueError), match=name):
            call()
