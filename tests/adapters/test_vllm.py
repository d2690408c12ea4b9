from types import SimpleNamespace

import pytest
import torch

import lantern_kernels as lk
from lantern_kernels.adapters import _faults, vllm
from support.hosts import P, follows, recorded

RECORDED = recorded("vllm")
# What vLLM 0.36.0 passes by name, besides the positional arguments and `draft_temperature`.
KEYWORDS = {
    "use_fp64": False,
    "use_block_verification": False,
    "fly_window_size": 0,
    "fly_entropy_threshold": 0.3,
    "fly_entropy_top_k": 3,
    "skip_masked_vocab_blocks": True,
}


def run(step, **options):
    cache = None
    if "values" in step:
        cache = SimpleNamespace(values=step["values"], row_mapping=step.get("row_mapping"))
    chains = [step[name] for name in ("draft_sampled", "cu_num_logits", "pos", "idx_mapping")]
    if "draft_temperature" in step:  # recorded in vLLM 0.36.0, and the others in 0.35.0
        options = {"draft_temperature": step["draft_temperature"]} | options
    tables = step["temperature"], step["seed"]
    return vllm.rejection_sample(
        step["target_logits"], cache, *chains, None, None, *tables, 3, **KEYWORDS | options
    )


def chains_of_one_draft(drafts, temperature=1.0):
    """Requests that all have the distribution P."""
    count = len(drafts)
    return {
        "target_logits": P.log().repeat(2 * count, 1),
        "draft_sampled": drafts.repeat_interleave(2),
        "cu_num_logits": 2 * torch.arange(count + 1),
        "pos": torch.tensor([7, 8]).repeat(count),
        "idx_mapping": torch.arange(count),
        "temperature": torch.full((count,), temperature),
        "seed": torch.arange(count) - 2**62,
    }


@pytest.mark.parametrize("case", RECORDED)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_batch_that_vllm_verified(case, backend, device, monkeypatch):
    step = {name: x.to(device) for name, x in RECORDED[case].items()}
    monkeypatch.setattr(vllm, "uniforms", lambda *_, **__: step["uniforms"])
    sampled, count = run(step, backend=backend)
    assert (sampled.dtype, count.dtype) == (torch.int64, torch.int32)
    assert torch.equal(count, step["num_sampled"])
    # vLLM draws a sampled request's fresh token in another way.
    greedy = step["temperature"][step["idx_mapping"]] == 0
    same = (torch.arange(4, device=device) != count[:, None] - 1) | greedy[:, None]
    assert torch.equal(sampled[same], step["sampled"][same])


@pytest.mark.parametrize("case", RECORDED)
def test_the_filters_may_move_into_the_call(case):
    step = RECORDED[case]
    unfiltered = step | {"target_logits": step["unfiltered_logits"]}
    assert not torch.equal(run(unfiltered)[0], run(step)[0])
    assert torch.equal(run(unfiltered, top_k=step["top_k"], top_p=step["top_p"])[0], run(step)[0])


def test_a_draft_that_the_call_cuts_may_pool():
    step, rule = chains_of_one_draft(torch.tensor([0])), lk.Lantern(torch.ones(6, 1).long(), 1)
    assert run(step, top_k=torch.tensor([1]))[0].tolist() == [[1, -1, -1, -1]]
    assert run(step, top_k=torch.tensor([1]), rule=rule)[0].tolist() == [[0, 1, -1, -1]]


@pytest.mark.parametrize("sampled_drafts", [False, True])
@pytest.mark.parametrize("varied", ["seed", "pos"])
def test_the_tokens_follow_p(sampled_drafts, varied):
    torch.manual_seed(0)
    count, draft_logits = 3000, P.roll(1).log()
    q = (draft_logits / 0.5).softmax(0) if sampled_drafts else torch.eye(6)[1]
    step = chains_of_one_draft(q.multinomial(count, True), 0.5)
    if sampled_drafts:
        step["values"] = draft_logits.expand(count, 3, 6)
    if varied == "pos":  # one request, step after step
        step |= {"seed": torch.full((count,), 5), "pos": torch.arange(2 * count)}
    sampled, length = run(step)
    assert follows(sampled[:, 0], P) and follows(sampled[length == 2, 1], P)
    assert abs((length == 2).float().mean() - torch.minimum(P, q).sum()) < 0.03


@pytest.mark.parametrize(("known", "draft_temperature"), [(6, 0.25), (4, 1.0)])
def test_a_drafter_with_its_own_temperature_or_fewer_tokens(known, draft_temperature):
    count = 3000
    draft_logits = P.roll(1).log()[:known]
    q = (draft_logits / draft_temperature).softmax(0)
    step = chains_of_one_draft(q.multinomial(count, True))
    step["values"] = draft_logits.expand(count, 3, known)
    sampled, length = run(step, draft_temperature=torch.full((count,), draft_temperature))
    assert follows(sampled[:, 0], P) and follows(sampled[length == 2, 1], P)
    assert abs((length == 2).float().mean() - torch.minimum(P[:known], q).sum()) < 0.03


def test_a_request_does_not_depend_on_its_batch():
    step = RECORDED["sampled"]
    together = run(step)[0]
    for b, (lo, hi) in enumerate(step["cu_num_logits"].unfold(0, 2, 1).tolist()):
        alone = {name: step[name][lo:hi] for name in ("target_logits", "draft_sampled", "pos")}
        alone |= {"cu_num_logits": torch.tensor([0, hi - lo])}
        alone |= {"idx_mapping": step["idx_mapping"][b : b + 1]}
        assert torch.equal(run(step | alone)[0][0], together[b])


def test_a_fault_gives_an_unmasked_token_and_a_status():
    step = chains_of_one_draft(torch.tensor([1, 1, 1, 1, 6]), 0.0)
    logits = step["target_logits"]
    logits[0] = torch.tensor([-torch.inf, -1e4, -1e9, torch.nan, -torch.inf, -torch.inf])
    logits[2] = torch.tensor([-torch.inf, torch.nan, -3, torch.nan, -2, -1e4])
    logits[5] = torch.nan  # after a draft that passes
    status = torch.full((5,), -1)
    sampled, count = run(step, status=status)
    assert sampled[:, :2].tolist() == [[3, -1], [4, -1], [1, -1], [1, 1], [1, -1]]
    assert count.tolist() == [1, 1, 1, 2, 1]
    assert status.tolist() == [lk.Status.BAD_LOGITS] * 3 + [lk.Status.OK, lk.Status.BAD_TOKEN]


def test_each_fault_is_logged_once(device, caplog):
    _faults._fault_log.cache_clear()
    good = {name: x.to(device) for name, x in chains_of_one_draft(torch.tensor([1, 1])).items()}
    with torch.inference_mode():
        run(good | {"target_logits": good["target_logits"] * torch.nan})
    for _ in range(3):
        run(good)[0].tolist()  # vLLM reads each step's tokens
    assert [message.split(",")[0] for message in caplog.messages] == [
        "2 request(s) had status BAD_LOGITS"
    ]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"synthetic_conditional_rates": torch.ones(3)}, "synthetic"),
        ({}, {"use_block_verification": True}, "block"),
        ({}, {"fly_window_size": 2}, "FLy"),
        ({}, {"watermark_key": 0}, "watermarking"),
        ({}, {"top_k": torch.ones(2).int()}, "top_k"),
        ({}, {"draft_temperature": torch.ones(2)}, "draft_temperature"),
        ({"cu_num_logits": torch.tensor([2])}, {}, "cu_num_logits"),
        ({"values": torch.zeros(1, 2, 6)}, {}, "steps"),
    ],
)
def test_refusals(changes, options, message):
    with pytest.raises(ValueError, match=message):
        run(chains_of_one_draft(torch.tensor([1])) | changes, **options)


def test_nothing_is_read_on_the_host():
    sampled, _ = run({name: x.to("meta") for name, x in RECORDED["sharded"].items()})
    assert sampled.shape == (16, 4)
