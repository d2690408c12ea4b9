"""What `lantern check` runs: the kernels' own checks, then every draft on the demo model."""

import functools
import time

import torch
from torch import Tensor

from lantern_kernels import selfcheck
from lantern_kernels.selfcheck import Job, Mismatch, Outcome

from .. import demo
from ..decoder import Decoder
from ..errors import BadValue
from ..method import DRAFTS
from ..models.eagle import load_drafter
from ..models.loading import load_model
from . import peers

_LABELS = [0, 7]
_TOP_K = 4
_SLACK = 0.5  # in a guided logit: well above bf16's rounding, and well below a wrong token's gap


@torch.no_grad()
def _check_tokens(tokens: Tensor) -> None:
    """Scores them in one plain pass on the CPU, with no cache, tree or sampler."""
    model = load_model(demo.MODEL, device="cpu", dtype=torch.float32)
    states = model.states(model.condition(_LABELS), tokens[:, :-1].repeat(2, 1))
    positions = torch.arange(model.length).expand(len(states), -1)
    cond, uncond = model.head(states[:, -model.length :], positions).chunk(2)
    z = uncond + demo.CFG_SCALE * (cond - uncond)
    strays = z.gather(2, tokens[..., None])[..., 0] < z.topk(_TOP_K).values[..., -1] - _SLACK
    if strays.any():
        raise Mismatch(f"{int(strays.sum())} of {strays.numel()} tokens are outside top-k")


def _decode(draft: str, device: torch.device) -> Outcome:
    model = load_model(demo.MODEL, device=device)
    drafter = load_drafter(demo.DRAFTER, model)
    # Left to "auto", a slow machine might not draft at all.
    nodes: int | str = "auto" if draft in ("none", "static") else 8
    decoder = Decoder(
        model, drafter, draft=draft, nodes=nodes, cfg_scale=demo.CFG_SCALE, top_k=_TOP_K
    )
    for seed in (0, 2):  # the first time compiles and captures
        began = time.perf_counter()
        results = decoder.generate(_LABELS, seed=seed)
        seconds = time.perf_counter() - began
    _check_tokens(torch.tensor([result.tokens for result in results]))
    rate = len(results) * model.length / sum(result.steps for result in results)
    return Outcome(seconds, note=f"{rate:.2f} tokens a step")


def _assisted_step(who: str, device: torch.device) -> Outcome:
    return selfcheck.time_call(peers.assisted_step(who, device), device, graph=False)


def _jobs(device: torch.device) -> list[Job]:
    jobs = []
    if peers.installed("transformers"):
        for who in ("transformers", "our adapter"):
            step = functools.partial(_assisted_step, who, device)
            jobs.append(Job("assisted_step", who, step, ours=who != "transformers"))
    for draft in DRAFTS:
        jobs.append(Job("demo_images", draft, functools.partial(_decode, draft, device)))
    return jobs


def check(device: str | None = None, only: str | None = None) -> int:
    """Prints the report. Returns 1 if any check fails, and otherwise 0."""
    try:
        found = selfcheck.find_device(device)
        sglang = found.type == "cuda" and peers.has_sglang()
        verifiers = {"SGLang": peers.sglang_verify} if sglang else {}
        return selfcheck.check(found, only, more=_jobs(found), verifiers=verifiers)
    except ValueError as error:  # about an argument: the checks run in another process
        raise BadValue(str(error)) from error
