"""Trains the demo's tokenizer and model on Fashion-MNIST (Zalando SE, MIT licence).

    apt install dataset-fashion-mnist
    python python/examples/train_demo_model.py --out weights

docs/training.md has the command that then trains the drafter.
"""

import argparse
import gzip
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from lantern_decode.io.files import write_tensors
from lantern_decode.models.base import Shape
from lantern_decode.models.layers import LLAMAGEN_KEYS, split_blocks
from lantern_decode.models.llamagen import LlamaGen
from lantern_decode.models.vqgan import VQGAN, VQConfig
from lantern_decode.training.schedule import warm_cosine

TOKENIZER = VQConfig(codes=1024, widths=(16, 32, 32), latent=32, blocks=1, attention=(2,))
SHAPE = Shape(layers=8, heads=2, kv_heads=2, head_dim=64, width=128, inner=384)
BATCH = 32


def read_idx(path: Path, header: int) -> Tensor:
    return torch.from_numpy(np.frombuffer(gzip.decompress(path.read_bytes()), "u1")[header:].copy())


def pixels(images: Tensor) -> Tensor:
    """uint8 [B,28,28] to [B,3,32,32] in [-1, 1]."""
    return (F.pad(images, (2, 2, 2, 2)) / 127.5 - 1)[:, None].expand(-1, 3, -1, -1)


def fit(model: nn.Module, loss_at: Callable[[int], Tensor], steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: warm_cosine(s, 100, steps))
    device = next(model.parameters()).device
    for step in (progress := trange(steps, desc=type(model).__name__)):
        with torch.autocast(device.type, torch.bfloat16):
            loss = loss_at(step)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=loss.item(), refresh=False)


def train_tokenizer(images: Tensor, steps: int) -> VQGAN:
    vq = VQGAN(TOKENIZER).to(images.device, memory_format=torch.channels_last)  # type: ignore
    table = vq.quantize.get_parameter("embedding.weight")
    table.data = F.normalize(table.data, dim=1)
    used = torch.zeros(len(table), dtype=torch.bool, device=images.device)

    def loss_at(step: int) -> Tensor:
        x = pixels(images[torch.randint(len(images), (BATCH,))])
        z = vq.latents(x).float()
        with torch.autocast(images.device.type, enabled=False), torch.no_grad():
            if step % 50 == 0 and step < 0.8 * steps:  # move idle codes to where the data is
                idle = (~used).nonzero()[:, 0]
                table[idle] = z.flatten(0, 2)[torch.randperm(BATCH * 64)[: len(idle)]]
                used.zero_()
            ids = vq.nearest(z)
            used[ids] = True
        code = vq.codebook[ids]
        y = vq.render(z + (code - z).detach()).float()
        pull = F.mse_loss(code, z.detach()) + 0.25 * F.mse_loss(z, code.detach())
        return F.l1_loss(y, x) + F.mse_loss(y, x) + pull

    fit(vq, loss_at, steps, 2e-3)
    return vq.eval()


def train_model(tokens: Tensor, labels: Tensor, steps: int) -> LlamaGen:
    model = LlamaGen(SHAPE, TOKENIZER.codes, grid=8, labels=10).to(tokens.device)
    for weight in model.parameters():
        if weight.ndim == 2:
            nn.init.normal_(weight, std=0.02)

    def loss_at(step: int) -> Tensor:
        batch = torch.randint(len(tokens), (BATCH,))
        rows = torch.arange(BATCH) + BATCH * (torch.rand(BATCH) < 0.1)  # a tenth lose their class
        prefix = model.condition(labels[batch].tolist()).rows(rows)
        logits = model.output(model.states(prefix, tokens[batch, :-1]))
        return F.cross_entropy(logits.flatten(0, 1), tokens[batch].flatten())

    fit(model, loss_at, steps, 2e-3)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the demo's tokenizer and model.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--tokenizer-steps", type=int, default=3000)
    parser.add_argument("--model-steps", type=int, default=10000)
    args = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images = read_idx(args.data / "train-images-idx3-ubyte.gz", 16).view(-1, 28, 28).to(device)
    labels = read_idx(args.data / "train-labels-idx1-ubyte.gz", 8)
    args.out.mkdir(parents=True)

    vq = train_tokenizer(images, args.tokenizer_steps)
    write_tensors(args.out / "vq.safetensors", {k: v.half() for k, v in vq.state_dict().items()})
    tokens = torch.cat([vq.encode(pixels(batch)) for batch in images.split(100)])
    model = train_model(tokens, labels, args.model_steps).half()
    state = split_blocks(model.state_dict(), LLAMAGEN_KEYS, SHAPE)
    write_tensors(args.out / "gpt.safetensors", state, {"grid": "8", "heads": "2"})


if __name__ == "__main__":
    main()
