"""Faults reported against other verifiers, and the statuses."""

import numpy as np
import pytest
import torch

import lantern_kernels as lk
from support.cases import random_case, results

RING = (torch.arange(8)[:, None] + torch.arange(1, 8)) % 8


@pytest.fixture
def verify(backend, device):
    def run(logits, tokens, parents=None, **options):
        def place(x):
            return torch.as_tensor(x).to(device) if isinstance(x, list | torch.Tensor) else x

        options = {name: place(value) for name, value in options.items()}
        return lk.verify(place(logits), place(tokens), place(parents), backend=backend, **options)

    return run


@pytest.mark.parametrize("width", [5, 1001, 16385])
def test_a_slice_or_an_offset_reads_like_a_copy(width, verify, device):
    torch.manual_seed(width)
    logits = torch.randn(2, 3, width, device=device).bfloat16()
    wide = torch.nn.functional.pad(logits, (0, 3), value=100)
    shifted = torch.nn.functional.pad(logits.flatten(), (1, 0), value=100)[1:].view_as(logits)
    tokens, uniforms = logits.argmax(-1).roll(1, 1), torch.rand(2, 3) * 0.3
    expected = results(verify(logits, tokens, uniforms=uniforms))
    assert results(verify(wide[..., :width], tokens, uniforms=uniforms)) == expected
    assert results(verify(shifted, tokens, uniforms=uniforms)) == expected


def test_offsets_beyond_32_bits(verify, device):
    # Only the touched pages of this 4 GB buffer are ever backed by memory.
    buffer = torch.empty(2**31 + 64, dtype=torch.float16, device=device)
    logits = buffer.as_strided((3, 2, 16), (2**30, 16, 1)).fill_(-torch.inf)
    logits[:2, :, 3] = logits[2, :, 7] = 0
    assert verify(logits, [[0, 3]] * 3).tolist() == [[3, 3], [3, 3], [7]]


@pytest.mark.gpu
def test_more_than_2_to_the_31_logits(verify, device):
    logits = torch.zeros(33, 256, 262_144, dtype=torch.bfloat16, device=device)
    logits[-1, :, 7] = 100
    assert verify(logits, torch.full((33, 256), -1)).tolist()[-1] == [7]


def test_a_request_ignores_its_batch(backend, device):
    for seed in range(2):
        case = random_case(seed, batch=15, nodes=14, vocabulary=67)  # a block per request
        case.settings, case.value = {"top_k": 20}, 1.0
        case.parents = case.parents.expand_as(case.tokens)
        together = results(case.run(backend, device))[2]
        for name in ("logits", "tokens", "parents", "uniforms", "uncond_logits", "draft_probs"):
            if getattr(case, name) is not None:
                setattr(case, name, getattr(case, name)[2:3])
        assert results(case.run(backend, device)) == [together]


def test_shifted_ids(verify, device):
    torch.manual_seed(0)
    logits, tokens, uniforms = torch.randn(6, 4, 8), torch.randint(8, (6, 4)), torch.rand(6, 4)
    plain = verify(logits, tokens, rule=lk.Lantern(RING.to(device), 0.5), uniforms=uniforms)
    shifted = verify(
        torch.nn.functional.pad(logits, (4, 3), value=torch.nan),
        tokens + 4,
        rule=lk.Lantern(RING.numpy().astype(np.uint16), 0.5, offset=4),
        token_range=(4, 12),
        uniforms=uniforms,
    )
    assert plain.relaxed.sum() > 0
    assert shifted.tolist() == [[token + 4 for token in row] for row in plain.tolist()]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("temperature", 0.7, [-1.0, torch.nan, torch.inf]),
        ("top_p", 0.8, [0.0, 1.5, torch.nan]),
        ("top_k", 3, [-2]),
        ("cfg_scale", 1.0, [2.0, torch.nan]),  # there is no uncond_logits
        ("delta", 0.3, [-0.1, 1.1, torch.nan]),
        ("ratio", 2.0, [0.5, torch.inf]),
    ],
)
def test_one_bad_setting_spoils_one_request(name, good, bad, verify, schedule, device):
    def run(value):
        rules = {"delta": lk.BoundedTV, "ratio": lk.LanternPP}
        options = {"rule": rules[name](RING.to(device), value)} if name in rules else {name: value}
        return results(verify(logits, tokens, uniforms=uniforms, **options))

    torch.manual_seed(1)
    shape = (len(bad) + 1, 3)
    logits, tokens, uniforms = torch.randn(*shape, 8), torch.randint(8, shape), torch.rand(shape)
    found = run(torch.tensor([*bad, good], device=device))
    assert found == [([], [], 0, lk.Status.BAD_PARAMETER)] * len(bad) + run(good)[-1:]


def test_precedence_of_statuses(verify, schedule):
    logits = torch.zeros(5, 3, 4)
    logits[:4] = torch.nan
    tokens = [[0, 9, 1]] * 3 + [[-7, 1, 1]] * 2
    parents = [[-1, 0, 2]] * 2 + [[-1, 0, 1]] * 3
    uniforms = [[0.5, 1.0, 0.5]] + [[0.5] * 3] * 4
    out = verify(logits, tokens, parents, uniforms=uniforms)
    assert out.status.tolist() == [1, 2, 3, 4, 0]
    assert out.length.tolist() == [0, 0, 0, 0, 1]
    with pytest.raises(ValueError, match="request 0 has status BAD_PARAMETER"):
        out.tolist()


def test_padding_hides_its_parent_entry_and_its_descendants(verify, schedule):
    tree = lk.Tree([-1, 99, 1, 2, 0], max_depth=1, max_children=1)
    out = verify(torch.zeros(1, 5, 4), [[0, -1, 77, 1, 2]], tree, uniforms=torch.zeros(1, 5))
    assert results(out) == [([2, 0], [0, 4], 0, 0)]


@pytest.mark.parametrize(("depth", "children", "status"), [(2, 2, 0), (1, 2, 2), (2, 1, 2)])
def test_a_tree_beyond_its_bounds(depth, children, status, verify):
    tree = lk.Tree([-1, 0, 0, 1], max_depth=depth, max_children=children)
    assert verify(torch.zeros(1, 4, 4), [[0, 1, 2, 3]], tree).status.item() == status


def test_only_rows_in_use_must_be_sound(verify, schedule):
    logits, draft_probs = torch.zeros(5, 3, 4), torch.full((5, 3, 4), 0.25)
    uncond, uniforms = logits.clone(), torch.zeros(5, 3)
    logits[0, 2], draft_probs[0, 1:] = torch.nan, torch.nan  # a node not reached, and leaves
    draft_probs[1, 0, 3], draft_probs[2, 0, 3] = -0.1, torch.inf
    logits[3, 1, 0], uncond[3, 1, 0] = -3e38, 3e38  # overflows under guidance
    uncond[4, 0, 0] = torch.inf
    options = {"uncond_logits": uncond, "cfg_scale": 2.0, "draft_probs": draft_probs}
    out = verify(logits, [[0, 1, 2]] * 5, [-1, 0, 0], uniforms=uniforms, **options)
    assert out.status.tolist() == [0, 4, 4, 4, 4]


def test_a_tiny_residual_keeps_its_digits(verify):
    logits = torch.tensor([1 - 4e-6, 1e-6, 3e-6]).log().expand(2, 3, 3)
    uniforms = [[0.5, 0.9999999, 0.249], [0.5, 0.9999999, 0.251]]
    out = verify(logits, [[0, 0, 1]] * 2, [-1, 0, 0], uniforms=uniforms)
    assert out.tolist() == [[1, 0], [2]]


@pytest.mark.parametrize("tiny", [1e-7, 1e-41])
def test_a_tiny_remainder_of_q_keeps_its_digits(tiny, verify):
    # Rejecting token 0 leaves r = [0, .25, .25, .5] and d = [0, .75, .25, 0]: a is 1/3.
    logits = torch.tensor([0.2, 0.2, 0.2, 0.4]).log().expand(2, 3, 4)
    options = {"draft_probs": torch.tensor([1, 3 * tiny, tiny, 0]).expand(2, 3, 4)}
    uniforms = [[0.01, 0.9, 0.33], [0.01, 0.9, 0.34]]
    out = verify(logits, [[0, 0, 1]] * 2, [-1, 0, 0], uniforms=uniforms, **options)
    assert out.tolist() == [[1, 0], [3]]


def test_a_rejection_that_leaves_nothing_keeps_the_residual(verify):
    # In fp32, p is [.5, .5] and d is [.5 + 6e-8, .5]: the draft can fail with no excess anywhere.
    draft_probs = torch.tensor([0.5 + 2**-24, 0.5]).expand(2, 2, 2)
    uniforms = [[0.25, 1 - 2**-24], [0.75, 1 - 2**-24]]
    out = verify(torch.zeros(2, 2, 2), [[0, 0]] * 2, draft_probs=draft_probs, uniforms=uniforms)
    assert out.tolist() == [[0], [1]]


def test_the_generator_repeats_and_inputs_are_unchanged(verify, device):
    logits, tokens = torch.zeros(8, 2, 64, device=device), torch.zeros(8, 2, dtype=torch.int32)
    runs = [
        verify(logits, tokens, generator=torch.Generator(device).manual_seed(seed)).tolist()
        for seed in (1, 1, 2)
    ]
    assert runs[0] == runs[1] != runs[2]
    assert not logits.any()


def test_an_empty_batch(verify):
    assert verify(torch.zeros(0, 3, 4), torch.zeros(0, 3, dtype=torch.int64)).tolist() == []
