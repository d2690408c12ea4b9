"""Training images as tokens on disk. States are far larger, so training computes them anew.

A shard is a safetensors file: `tokens` int32 [n,length], and in its metadata `format` and
`prompts`, a JSON list of n labels or captions.
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from ..decoder import Decoder
from ..io import checkpoints, files, images, runs
from ..models.base import ImageModel

FORMAT, SHARD = 1, 128

Prompts = list[int | str]
Source = Callable[[range], tuple[Prompts, Tensor]]  # some examples' prompts and tokens


def from_images(
    model: ImageModel, examples: Sequence[tuple[Path, int | str]], batch_size: int
) -> Source:
    @torch.no_grad()
    def make(indices: range) -> tuple[Prompts, Tensor]:
        read = [(images.read(examples[i][0], model.side()), examples[i][1]) for i in indices]
        pixels = [images.to_pixels(image) for image, _ in read if image is not None]
        tokens = [torch.zeros(0, model.length, dtype=torch.int64)]
        for first in range(0, len(pixels), batch_size):
            tokens.append(model.encode(torch.stack(pixels[first : first + batch_size])).cpu())
        return [prompt for image, prompt in read if image is not None], torch.cat(tokens)

    return make


def from_samples(decoder: Decoder, prompts: Prompts, seed: int, batch_size: int) -> Source:
    def make(indices: range) -> tuple[Prompts, Tensor]:
        chosen = prompts[indices.start : indices.stop]
        stream = decoder.stream(chosen, seed=seed + indices.start, batch_size=batch_size)
        made = {}
        for result in stream:
            if result.error is None:
                made[result.index] = result.tokens
            else:
                tqdm.write(f"skipped sample {indices[result.index]}: {result.error}", sys.stderr)
        if not made:
            raise ValueError(f"all of samples {indices.start} to {indices[-1]} failed")
        return [chosen[i] for i in sorted(made)], torch.tensor([made[i] for i in sorted(made)])

    return make


def _shards(folder: Path, count: int) -> dict[Path, range]:
    parts = (range(first, min(first + SHARD, count)) for first in range(0, count, SHARD))
    return {folder / f"{number:06}.safetensors": part for number, part in enumerate(parts)}


def write(folder: Path, count: int, source: Source) -> int:
    """Writes this rank's share of the missing shards. Returns how many images it had to skip."""
    folder.mkdir(exist_ok=True)
    rank, size = runs.rank_and_size()
    mine = [
        item for item in list(_shards(folder, count).items())[rank::size] if not item[0].exists()
    ]
    total = skipped = sum(len(part) for _, part in mine)
    with tqdm(total=total, desc="tokens", unit="image", disable=rank > 0 or not mine) as progress:
        for path, part in mine:
            prompts, tokens = source(part)
            metadata = {"format": str(FORMAT), "prompts": json.dumps(prompts)}
            files.write_tensors(path, {"tokens": tokens.int()}, metadata)
            progress.update(len(part))
            skipped -= len(prompts)
    return skipped


def read(folder: Path, count: int) -> tuple[Prompts, Tensor]:
    prompts, tokens = [], []
    for path in _shards(folder, count):
        tokens.append(runs.read_back(path)["tokens"])
        metadata = checkpoints.read_metadata(path)
        if metadata.get("format") != str(FORMAT):
            raise ValueError(f"{path} is not in a format that this version reads")
        prompts += json.loads(metadata["prompts"])
    return prompts, torch.cat(tokens)
