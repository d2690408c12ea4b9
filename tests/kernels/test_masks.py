"""What may pool: no masked draft, however a host wrote the mask, and no token with itself."""

import pytest
import torch

import lantern_kernels as lk
from support.cases import Case, results

RING = (torch.arange(8)[:, None] + torch.arange(1, 8)) % 8
BF16_MIN = torch.finfo(torch.bfloat16).min


def drafting_five(cond, uncond=None, **settings):
    """A request for each row of `cond` [B,8]. Its draft passes if it has or pools any mass."""
    count = len(cond)
    tokens = torch.tensor([[0, 5]] * count)
    case = Case(
        cond[:, None].expand(-1, 2, -1), tokens, torch.tensor([-1, 0]), torch.zeros(count, 2)
    )
    case.uncond_logits = None if uncond is None else uncond[:, None].expand(-1, 2, -1)
    case.rule = "lantern"
    case.value = 0.99
    case.neighbors = RING
    case.settings = settings
    return case


def rows_with(values, dtype=torch.float32):
    """Token 0 is the likeliest, and token 5 has each of `values` in turn."""
    rows = torch.zeros(len(values), 8, dtype=dtype)
    rows[:, 0] = 0.5
    rows[:, 5] = torch.tensor(values, dtype=dtype)
    return rows


def passes(case, backend, device):
    found = results(case.run(backend, device))
    assert all(status == 0 for *_, status in found)
    assert [len(tokens) for tokens, *_ in found] == [len(x[0]) for x in plain_loop(case)]
    return [len(tokens) == 2 for tokens, *_ in found]


def plain_loop(case):
    """The oracle's results, close calls included: a uniform of 0 is always one."""
    for b in range(len(case.tokens)):
        rows = [None if x is None else x[b].double() for x in (case.logits, case.uncond_logits)]
        rows = [
            None if x is None else x.masked_fill(x <= BF16_MIN, -torch.inf).numpy() for x in rows
        ]
        yield case.oracle(b).verify(rows[0], [0, 5], [-1, 0], [0, 0], rows[1])


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_stand_in_is_a_mask(dtype, temperature, backend, device):
    values = [-torch.inf, torch.finfo(dtype).min, -1e4, -1008, -992]
    if dtype == torch.float32:
        values += [-1e9, BF16_MIN, -65504]
    case = drafting_five(rows_with(values, dtype), temperature=temperature)
    assert passes(case, backend, device) == [value == -992 for value in values]


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_gap_is_measured_from_each_rows_maximum(temperature, backend, device):
    shifts = torch.tensor([[-5000.0, -5000], [0, -5000], [-5000, 3000], [3000, 0]])
    rows = rows_with([-900.0] * 4 + [-1100.0] * 4)
    cond, uncond = rows + shifts.repeat(2, 1).T[..., None]
    case = drafting_five(cond, uncond, cfg_scale=2.0, temperature=temperature)
    assert passes(case, backend, device) == [True] * 4 + [False] * 4


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_stand_in_that_guidance_hides_never_pools(temperature, backend, device):
    """Top-k cuts the draft, or it is not the argmax, so it can pass only by pooling."""
    scales = torch.tensor([3, 1, 0.05, 0, -1, 0, 0.95, 1, 3, 0, -1, 0, 1])
    cond = rows_with([-1e4] * 4 + [-1.0] * 4 + [-1e4] * 3 + [-1.0] * 2)
    uncond = rows_with([-1.0] * 4 + [-1e4] * 7 + [-1.0] * 2)
    case = drafting_five(cond, uncond, cfg_scale=scales, temperature=temperature, top_k=7)
    assert passes(case, backend, device) == [False] * 11 + [True] * 2


def test_a_hard_mask_in_either_row_holds_at_every_scale(backend, device):
    scales = torch.tensor([-2.0, 0, 1, 7.5]).repeat(2)
    rows = rows_with([BF16_MIN] * 4 + [0.0] * 4)
    assert not any(passes(drafting_five(rows, rows.flip(0), cfg_scale=scales), backend, device))


def test_a_token_in_its_own_row_has_no_mass(backend, device):
    probs = torch.tensor([0.1, 0.05, 0.85], device=device)
    rule = lk.Lantern(torch.tensor([[0, 1, 0, 2]], device=device), 0.2, offset=4)
    probs = torch.nn.functional.pad(probs, (4, 0))
    mass, count = lk.aggregate(probs, torch.tensor([4], device=device), rule, backend=backend)
    assert (mass.item(), count.item()) == (pytest.approx(0.15), 3)

    verdict = lk.verify(
        probs.log().expand(2, 2, 7),
        torch.tensor([[0, 4]] * 2, device=device),
        rule=rule,
        token_range=(2, 7),
        uniforms=torch.tensor([[0, 0.149], [0, 0.151]], device=device),
        backend=backend,
    )
    assert verdict.tolist() == [[4, 4], [6]]


def test_a_greedy_draft_does_not_pool_with_itself(backend, device):
    logits = torch.tensor([0.4, 0.6], device=device).log().expand(1, 2, 2)
    rule = lk.Lantern(torch.tensor([[0]], device=device), 0.5)
    tokens = torch.zeros(1, 2, dtype=torch.int64, device=device)
    assert lk.verify(logits, tokens, rule=rule, temperature=0, backend=backend).tolist() == [[1]]
