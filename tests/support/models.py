"""Tiny random LlamaGen checkpoints, in the published layouts."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lantern_decode as ld
from lantern_decode.models.base import Shape
from lantern_decode.models.eagle import Eagle, drafter_vocabulary, save_drafter
from lantern_decode.models.layers import LLAMAGEN_KEYS, split_blocks
from lantern_decode.models.llamagen import LlamaGen
from lantern_decode.models.vqgan import VQGAN, VQConfig

SHAPE = Shape(layers=2, heads=2, kv_heads=2, head_dim=8, width=16, inner=24)


def small_vq(codes):
    return VQGAN(VQConfig(codes, code_dim=4, widths=(8, 8), latent=8, blocks=1, attention=(1,)))


def llamagen(vocabulary=12, grid=4, **conditioning):
    torch.manual_seed(0)
    model = LlamaGen(SHAPE, vocabulary, grid, **(conditioning or {"labels": 3}))
    model.vq = small_vq(vocabulary)
    return model.eval().requires_grad_(False)


def drafter_for(model, **options):
    torch.manual_seed(1)
    network = Eagle(model.shape, drafter_vocabulary(model), **options)
    return network.to(model.device).eval().requires_grad_(False)


def small(draft):
    """A decoder's arguments for a quick, fixed size of each draft."""
    tree = {"tree": [[0], [1], [0, 0], [1, 0], [0, 0, 0]]}
    return {"none": {}, "static": tree}.get(draft, {"nodes": 6})


def save(model, folder):
    """Writes gpt.pt, vq.pt and drafter/, and returns the flags that load the first two."""
    state = {key: value for key, value in model.state_dict().items() if not key.startswith("vq.")}
    torch.save({"model": split_blocks(state, LLAMAGEN_KEYS, model.shape)}, folder / "gpt.pt")
    torch.save({"model": model.vq.state_dict()}, folder / "vq.pt")
    (folder / "drafter").mkdir()
    save_drafter(drafter_for(model), folder / "drafter", torch.float32)
    files = ["--model", str(folder / "gpt.pt"), "--vq", str(folder / "vq.pt")]
    return [*files, "--grid", str(model.grid), "--heads", "2"]


@torch.no_grad()
def logits_without_a_cache(model, prompts, tokens, cfg_scale):
    """Guided float64 logits [B,T+1,V] for every prefix of `tokens` [B,T]."""
    states = model.states(model.condition(prompts), tokens.repeat(2, 1))[:, -1 - tokens.shape[1] :]
    index = torch.arange(tokens.shape[1] + 1, device=tokens.device)[None]
    cond, uncond = model.head(states, index).double().chunk(2)
    return uncond + cfg_scale * (cond - uncond)


def step_without_a_host(model, draft):
    """Runs a step on the meta device, which refuses host reads. Returns the devices it used."""
    model, devices = copy.deepcopy(model).to("meta"), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            devices.update(x.device.type for x in tree_leaves((args, result)) if torch.is_tensor(x))
            return result

    decoder = ld.Decoder(model, drafter_for(model), draft=draft, log_probs=True, **small(draft))
    runner = decoder._new_runner(decoder.method.resolved(model, 2))
    runner.reserve(images=2, rows=2, prompt_slots=8)
    model.rotary  # noqa: B018 (a prefill would have moved it to the device)
    with Watch():
        runner.step(2, runner.method)
    return devices
