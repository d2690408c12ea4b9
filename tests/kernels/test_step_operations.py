"""The decoder's private operations, against plain loops."""

import math
import random

import pytest
import torch
from scipy import stats

import lantern_kernels as lk
from lantern_kernels.core.arguments import Progress
from lantern_kernels.ops.bookkeeping import commit, place_nodes
from lantern_kernels.ops.coupling import couple
from lantern_kernels.ops.drafting import gather_inputs, likeliest
from support.cases import scatter


def progress_at(counts, device, length=6):
    def ints(value, *shape):
        return torch.full((len(counts), *shape), value, device=device)

    count = torch.tensor(counts, device=device)
    root = count[:, None] + ints(10, 2)
    return Progress(
        ints(9, length), ints(9, length), count, ints(7, 1), root, *map(ints, (2, 1, 0))
    )


def test_place_nodes(fused_or_reference, device):
    tokens = torch.tensor([[0, 3, -1, 99], [5, 1, 2, 4]], dtype=torch.int32, device=device)
    depth = torch.tensor([0, 1, 1, 2], device=device)
    found = place_nodes(tokens, depth, progress_at([1, 5], device), 8, backend=fused_or_reference)
    assert [x.tolist() for x in found] == [
        [[7, 3, -1, 99], [7, 1, 2, -1]],
        [[7, 3, 0, 7]] * 2 + [[7, 1, 2, 4]] * 2,
        [[1, 2, 2, 3]] * 2 + [[5, 6, 6, 7]] * 2,
    ]


def test_commit(fused_or_reference, device):
    """An ordinary step, one that passes the image's end, a finished image, and a fault."""
    progress = progress_at([1, 5, 6, 2], device)
    fields = [[4, 5, -1] * 3 + [-1] * 3, [0, 2, -1] * 3 + [-1] * 3]
    fields += [[2, 2, 2, 0], [1, 1, 1, 0], [0, 0, 4, 3]]
    packed = torch.tensor([x for field in fields for x in field], device=device)
    commit(progress, lk.Verdict(4, 3, packed), backend=fused_or_reference)
    assert {name: x.tolist() for name, x in progress._asdict().items()} == {
        "tokens": [[9, 4, 5, 9, 9, 9], [9, 9, 9, 9, 9, 4], [9] * 6, [9] * 6],
        "path": [[9, 0, 2, 9, 9, 9], [9, 9, 9, 9, 9, 0], [9] * 6, [9] * 6],
        "count": [3, 6, 6, 6],
        "last": [[5], [4], [7], [7]],
        "root": [[13, 13], [16, 16], [16, 16], [16, 16]],
        "steps": [3, 3, 2, 3],
        "relaxed": [2, 2, 1, 1],
        "status": [0, 0, 0, 3],
    }


def coupled(p, q, x, uniforms, greedy):
    if p.isnan().any():
        return 0
    if greedy:
        return int(p.argmax())
    if q[x] > 0 and uniforms[1] < p[x] / q[x]:
        return x
    left = (p - q).clamp(min=0) if q[x] > 0 else p
    return int((left.cumsum(0) / left.sum() > uniforms[0]).nonzero()[0])


@pytest.mark.parametrize(("width", "fills"), [(5, False), (300, True), (4500, False)])
def test_couple(width, fills, fused_or_reference, device):
    torch.manual_seed(width)
    p, q = (3 * torch.randn(1, 3, 5, width) + torch.randn(2, 3, 5, width)).softmax(-1)
    guess, fill = q.flatten(0, 1).multinomial(1).view(3, 5), torch.randint(width, (3, 5))
    p[0, 2], q[0, 3, guess[0, 3]] = torch.nan, 0
    uniforms, temperature, shift = torch.rand(3, 5, 2), torch.tensor([1.0, 0, 1]), [0, 1, 2]
    inputs = [p, q, guess, uniforms, temperature, torch.tensor(shift)] + [fill] * fills
    inputs = [scatter(x.to(device), random.Random(width)) for x in inputs]
    tokens, probs = (x.cpu() for x in couple(*inputs, backend=fused_or_reference))
    for b in range(3):
        for i in range(5):
            new, n = i + shift[b] > 4, min(i + shift[b], 4)
            x = coupled(p[b, n].double(), q[b, n].double(), guess[b, n], uniforms[b, n], b == 1)
            x = fill[b, i] if new and fills else x
            certain = new or p[b, n].isnan().any()
            assert tokens[b, i] == x
            assert torch.equal(
                probs[b, i], (torch.arange(width) == x).float() if certain else p[b, n]
            )


def test_a_coupled_guess_follows_p_and_moves_as_seldom_as_it_can():
    torch.manual_seed(0)
    p, q, draws = torch.tensor([0.5, 0.1, 0.3, 0.1]), torch.tensor([0.2, 0.4, 0.1, 0.3]), 50_000
    guess = q.multinomial(draws, replacement=True)[None]
    rows = (x.expand(1, draws, 4) for x in (p, q))
    tokens, _ = couple(*rows, guess, torch.rand(1, draws, 2), torch.ones(1))
    assert (
        stats.chisquare(tokens[0].bincount(), [draws * x / 10 for x in (5, 1, 3, 1)]).pvalue > 1e-3
    )
    assert (tokens == guess).float().mean().item() == pytest.approx(0.5, abs=0.01)  # Σ min(p, q)


@pytest.mark.parametrize(("width", "k"), [(3, 5), (301, 10), (20_000, 2)])
def test_likeliest(width, k, fused_or_reference, device):
    torch.manual_seed(width)
    probs, above = torch.randint(40, (2, 3, width)) / 64, -torch.rand(2, 3)  # with many ties
    probs[0, 1], probs[1, 0, 1:], above[1, 2] = torch.nan, 0, -torch.inf
    inputs = (scatter(x.to(device), random.Random(k)) for x in (probs, above))
    tokens, scores = likeliest(*inputs, k, backend=fused_or_reference)
    rows = probs.flatten(0, 1).tolist(), above.flatten().tolist()
    for i, (row, so_far) in enumerate(zip(*rows, strict=True)):
        ids = [x for x in range(width) if row[x] > 0 and so_far > -math.inf]
        ids = sorted(ids, key=lambda x, row=row: -row[x])[:k]
        assert tokens.flatten(0, 1)[i].tolist() == ids + [-1] * (k - len(ids))
        expected = [math.log(row[x]) + so_far for x in ids] + [-math.inf] * (k - len(ids))
        assert scores.flatten(0, 1)[i].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (2, torch.bfloat16)])
def test_gather_inputs(rows, dtype, fused_or_reference, device):
    torch.manual_seed(rows)
    table, states = torch.randn(9, 11).to(dtype), torch.randn(2 * rows, 3, 11).to(dtype)
    ids, tokens = torch.tensor([8, 2, 5, 4]), torch.tensor([[3, -1, 1], [2, 0, 70]])
    picks, parents = torch.tensor([2, 0, 1, 9]), torch.tensor([[0, 2, -1, 1], [1, 1, 5, 0]])
    inputs = (table, ids, tokens, picks, states, parents)
    inputs = (scatter(x.to(device), random.Random(rows)) for x in inputs)
    found = gather_inputs(*inputs, backend=fused_or_reference).cpu()
    embedded, above = [[2, 4, 8, 2], [4, 5, 8, 4]], [[0, 2, 0, 1], [1, 1, 2, 0]]
    for row in range(2 * rows):
        expected = torch.cat([table[embedded[row // rows]], states[row, above[row // rows]]], 1)
        assert torch.equal(found[row], expected)
