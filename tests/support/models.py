"""Tiny random LlamaGen checkpoints, in the published layouts."""

import torch

from lantern_decode.models.base import Shape
from lantern_decode.models.eagle import Eagle, save_drafter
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
    network = Eagle(model.shape, model.drafter_vocabulary, **options)
    return network.to(model.device).eval().requires_grad_(False)


def save(model, folder):
    """Writes gpt.pt, vq.pt and drafter/, and returns the flags that load the first two."""
    state = {key: value for key, value in model.state_dict().items() if not key.startswith("vq.")}
    torch.save({"model": split_blocks(state, LLAMAGEN_KEYS, model.shape)}, folder / "gpt.pt")
    torch.save({"model": model.vq.state_dict()}, folder / "vq.pt")
    (folder / "drafter").mkdir()
    save_drafter(drafter_for(model), folder / "drafter", torch.float32)
    files = ["--model", str(folder / "gpt.pt"), "--vq", str(folder / "vq.pt")]
    return [*files, "--grid", str(model.grid), "--heads", "2", "--device", "cpu"]


@torch.no_grad()
def logits_without_a_cache(model, prompts, tokens, cfg_scale):
    """Guided float64 logits [B,T+1,V] for every prefix of `tokens` [B,T]."""
    states = model.states(model.condition(prompts), tokens.repeat(2, 1))[:, -1 - tokens.shape[1] :]
    index = torch.arange(tokens.shape[1] + 1, device=tokens.device)[None]
    cond, uncond = model.head(states, index).double().chunk(2)
    return uncond + cfg_scale * (cond - uncond)
