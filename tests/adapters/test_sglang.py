from types import SimpleNamespace

import pytest
import torch

import lantern_kernels as lk
from lantern_kernels.adapters import sglang
from support.hosts import recorded

RECORDED = recorded("sglang")
ROW = torch.tensor([0.4, 0.2, 0.15, 0.13, 0.12]).log()


def run(logits, candidates, first, after, steps, **options):
    """predicts, accept_index, accept_token_num and the verdict."""
    batch, nodes = candidates.shape
    index = torch.arange(batch * nodes, device=logits.device).view(batch, nodes)
    shapes = [batch * nodes], [batch, steps], [batch]
    outputs = [index.new_zeros(shape, dtype=torch.int32) for shape in shapes]
    return *outputs, sglang.verify_tree(
        *outputs, candidates, index, first, after, logits, **options
    )


def law(row, tensors, uncond=None, count=200, **settings):
    """The fresh token's distribution at a lone root, to within 1 / count."""
    if tensors:
        settings = {name: torch.tensor([value] * count) for name, value in settings.items()}
    if uncond is not None:
        settings["uncond_logits"] = uncond.expand(count, 1, -1)
    none, uniforms = torch.full((count, 1), -1), (torch.arange(count)[:, None] + 0.5) / count
    predicts, *_ = run(row.expand(count, -1), none, none, none, 1, uniforms=uniforms, **settings)
    return pytest.approx((predicts.bincount(minlength=len(row)) / count).tolist(), abs=1 / count)


def one_draft(row, draft, **options):
    tree = torch.tensor([[[0, draft]], [[1, -1]], [[-1, -1]]], device=row.device)
    return run(row.expand(2, -1), *tree, 2, **options)


@pytest.mark.parametrize("case", RECORDED)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_batch_that_sglang_verified(case, backend, device):
    step = SimpleNamespace(**{name: x.to(device) for name, x in RECORDED[case].items()})
    step.facts = SimpleNamespace(
        all_greedy=case == "greedy", need_top_k=True, need_top_p=True, need_min_p=True
    )
    predicts, accept_index, accepted, _ = run(
        step.logits,
        step.candidates,
        step.retrieve_next_token,
        step.retrieve_next_sibling,
        step.accept_index.shape[1],
        draft_probs=getattr(step, "draft_probs", None),
        uniforms=step.uniforms,
        backend=backend,
        **sglang.settings(step),
    )
    assert torch.equal(predicts, step.predict)
    assert torch.equal(accept_index, step.accept_index)
    assert torch.equal(accepted + 1, step.accept_lens)


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"top_k": 3, "top_p": 0.7}, [40, 20, 15, 0, 0]),
        ({"top_k": 2, "top_p": 0.7}, [40, 20, 0, 0, 0]),
        ({"top_k": 4, "top_p": 0.5}, [40, 20, 0, 0, 0]),
        ({"top_k": 2**30, "top_p": 0.7}, [40, 20, 15, 0, 0]),
        ({"top_p": 0.7}, [40, 20, 15, 0, 0]),
        ({"min_p": 0.31}, [40, 20, 15, 13, 0]),
        ({"min_p": 0.45, "top_p": 0.62}, [40, 20, 0, 0, 0]),
        ({"min_p": 0.35, "top_p": 0.62}, [40, 20, 15, 0, 0]),
        ({"min_p": 0.2, "temperature": 0.5}, [16, 4, 0, 0, 0]),
        ({"min_p": 1.0}, [1, 0, 0, 0, 0]),
    ],
)
def test_each_filter_is_measured_on_the_whole_row(settings, weights, tensors):
    assert [w / sum(weights) for w in weights] == law(ROW, tensors, **settings)


def test_the_filters_follow_guidance():
    uncond = torch.tensor([3.0, 0, -2, 5, -9])
    found = law((ROW + uncond) / 2, False, uncond, cfg_scale=2, top_k=4, top_p=0.7)
    assert found == [40 / 75, 20 / 75, 15 / 75, 0, 0]
    found = law(2 * uncond - ROW, False, uncond, cfg_scale=-1, top_k=4, top_p=0.7)
    assert found == [40 / 75, 20 / 75, 15 / 75, 0, 0]


@pytest.mark.parametrize("tensors", [False, True])
def test_top_k_of_one_is_the_argmax_on_a_tie(tensors):
    row = torch.tensor([1, 3.001, 3.002, 0], dtype=torch.bfloat16)
    assert law(row, tensors, temperature=1.0, top_k=1, top_p=0.9) == [0, 1, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_cut_draft_may_pool_and_a_masked_one_may_not(dtype, backend, device):
    rule = lk.Lantern(torch.zeros(5, 1, dtype=torch.int64, device=device), 1)
    options = {"rule": rule, "uniforms": torch.zeros(1, 2, device=device), "backend": backend}
    row = ROW.to(device, dtype, copy=True)
    assert one_draft(row, 4, min_p=0.4, **options)[2] == 1
    for mask in (-torch.inf, torch.finfo(dtype).min, -1e4):
        row[4] = mask
        assert one_draft(row, 4, min_p=0.4, **options)[2] == 0


@pytest.mark.parametrize(("temperature", "scale"), [(1e-3, 1.0), (500.0, 7.5), (1.0, -2.0)])
def test_a_cut_token_has_no_mass_and_no_mask_at_any_setting(temperature, scale):
    row = torch.tensor([1.0, 0.9, 0, 0, -0.5, torch.nan]) * temperature / scale - 4 * temperature
    options = {"temperature": temperature, "cfg_scale": scale, "token_range": (0, 5), "min_p": 0.5}
    options |= {"uncond_logits": torch.zeros(1, 2, 6), "uniforms": torch.zeros(1, 2)}
    assert one_draft(row, 4, **options)[2] == 0
    rule = lk.Lantern(torch.zeros(5, 1, dtype=torch.int64), 1)
    assert one_draft(row, 4, rule=rule, **options)[2] == 1


def test_a_greedy_request_pools_from_the_unfiltered_row():
    rule = lk.Lantern(torch.tensor([[2, 3]] * 5), 1)
    assert one_draft(ROW, 1, top_k=torch.tensor([1]), min_p=0.9, top_p=0.1, rule=rule)[2] == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("min_p", -0.1), ("min_p", 1.5), ("min_p", torch.nan), ("top_p", 0.0), ("top_p", 2.0)],
)
def test_a_setting_out_of_range(name, value):
    with pytest.raises(ValueError, match=name):
        one_draft(ROW, 1, top_k=3, **{name: value})
    *_, accepted, verdict = one_draft(ROW, 1, top_k=3, **{name: torch.tensor([value])})
    assert (accepted, verdict.status) == (-1, lk.Status.BAD_PARAMETER)


def test_the_filters_do_not_hide_nan(caplog):
    row = torch.tensor([3, 2, torch.nan])
    assert one_draft(row, 1, min_p=0.5)[3].status == lk.Status.BAD_LOGITS
    assert "1 request(s) had status BAD_LOGITS" in caplog.text


def test_nothing_is_read_on_the_host():
    links, each = torch.empty(2, 3, dtype=torch.int64, device="meta"), torch.empty(2, device="meta")
    settings = {"temperature": each, "top_k": each.int(), "top_p": each, "min_p": each}
    assert run(each.new_empty(6, 9), links, links, links, 3, **settings)[3].tokens.shape == (2, 3)


def test_greedy_against_a_walk_of_its_lists(device):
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


@pytest.mark.parametrize("name", ["top_k", "top_p", "min_p"])
def test_settings_holds_the_filters_in_use(name):
    facts = {f"need_{other}": other == name for other in ("top_k", "top_p", "min_p")}
    info = SimpleNamespace(temperatures=torch.ones(1, 1), top_ks=3, top_ps=0.5, min_ps=0.1)
    info.facts = SimpleNamespace(all_greedy=False, **facts)
    assert sglang.settings(info) == {"temperature": 1, name: getattr(info, f"{name}s")}


def test_the_filters_see_only_the_token_range():
    assert law(ROW, False, min_p=0.7, token_range=(1, 5)) == [0, 20 / 35, 15 / 35, 0, 0]


@pytest.mark.parametrize("nodes", [4, 11, 40])
def test_the_last_of_many_siblings_lands_at_its_retrieve_index(nodes):
    ids = torch.arange(nodes)[None]
    first, after = torch.where(ids == 0, 1, -1), torch.where(ids % (nodes - 1) > 0, ids + 1, -1)
    outputs = torch.full((nodes,), -9), torch.zeros(1, 2).long(), torch.zeros(1).long()
    logits = torch.eye(nodes).flip(0)
    sglang.verify_tree(*outputs, ids, ids.flip(1), first, after, logits, temperature=0)
    assert outputs[0].tolist() == [0] + [-9] * (nodes - 2) + [nodes - 1]
    assert outputs[1].tolist() == [[nodes - 1, 0]]
