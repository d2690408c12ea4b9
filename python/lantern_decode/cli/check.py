"""Check every kernel and every draft on this machine, time them, and print a report."""

import functools
import time
from argparse import Namespace

import torch
from torch import Tensor

from lantern_kernels.selfcheck import public_cases, report
from lantern_kernels.selfcheck.case import static_tree
from lantern_kernels.selfcheck.compare import Mismatch
from lantern_kernels.selfcheck.guard import guard
from lantern_kernels.selfcheck.jobs import Job, Outcome
from lantern_kernels.selfcheck.peers import Peer
from lantern_kernels.selfcheck.timing import time_call

from .. import demo, drafters
from ..decoder import Decoder
from ..evaluation import peers
from ..models.base import ImageModel
from ..models.eagle import load_drafter
from ..models.loading import load_model

add_arguments = report.add_arguments

_LABELS, _TOP_K = [0, 7], 4
_SLACK = 0.5  # in a guided logit: well above bf16's rounding, and well below a wrong token's gap


def before_generating(model: ImageModel, pools: bool) -> None:
    """On a GPU, bans each back end that fails a small case. `pools`: the rule needs a table."""
    if model.device.type == "cuda":
        unused = () if pools else ["proximity_table"]
        sizes = {"vocabulary": model.vocabulary, "head_width": model.shape.head_dim}
        guard(model.device, model.dtype, unused, **sizes)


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
    network = load_drafter(demo.DRAFTER, model)
    # Left to "auto", a slow machine might not draft at all.
    nodes: int | str = "auto" if draft in ("none", "static") else 8
    decoder = Decoder(
        model, network, draft=draft, nodes=nodes, cfg_scale=demo.CFG_SCALE, top_k=_TOP_K
    )
    for seed in (0, 2):  # the first time compiles and captures
        began = time.perf_counter()
        results = decoder.generate(_LABELS, seed=seed)
        seconds = time.perf_counter() - began
    _check_tokens(torch.tensor([result.tokens for result in results]))
    rate = len(results) * model.length / sum(result.steps for result in results)
    return Outcome(seconds, note=f"{rate:.2f} tokens a step")


def _sglang(logits: Tensor, uncond: Tensor, tokens: Tensor, uniforms: Tensor) -> peers.Call:
    parents, settings = static_tree(tokens.shape[1]).parents.tolist(), public_cases.guidance(uncond)
    return peers.sglang_verify(
        logits, tokens=tokens, parents=parents, uniforms=uniforms, **settings
    )


def _assisted_step(who: str, device: torch.device) -> Outcome:
    return time_call(peers.assisted_step(who, device), device, graph=False)


def run(args: Namespace) -> int:
    device = report.find_device(args.device)
    sglang = device.type == "cuda" and peers.has_sglang()
    jobs = report.operation_jobs(device, [Peer("verify_exact", "SGLang", _sglang)] * sglang)
    for who in ("transformers", "our adapter") if peers.installed("transformers") else ():
        step = functools.partial(_assisted_step, who, device)
        jobs.append(Job("assisted_step", who, step, ours=who != "transformers"))
    for draft in drafters.NAMES:
        jobs.append(Job("demo_images", draft, functools.partial(_decode, draft, device)))
    return report.print_report(device, jobs, args.only)
