"""Training images as tokens on disk. States are far larger, so training computes them anew.

A shard is a safetensors file: `tokens` int32 [n,length], and in its metadata `format` and
`prompts`, a JSON list of n labels or captions.
"""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from ..decoder import Decoder
from ..engine.request import Request
from ..errors import BadValue
from ..io import checkpoints, files, images, runs
from ..models.base import ImageModel

FORMAT = 1
SHARD = 128  # images

_log = logging.getLogger(__name__)

Prompts = list[int | str]
Source = Callable[[range], tuple[Prompts, Tensor]]  # some examples' prompts and tokens


def from_images(
    model: ImageModel, examples: Sequence[tuple[Path, int | str]], batch_size: int
) -> Source:
    @torch.no_grad()
    def make(indices: range) -> tuple[Prompts, Tensor]:
        height, width = model.image_size()
        read = [(images.read(examples[i][0], height, width), examples[i][1]) for i in indices]
        pixels = [images.to_pixels(image) for image, _ in read if image is not None]
        tokens = [torch.zeros(0, model.length, dtype=torch.int64)]
        for first in range(0, len(pixels), batch_size):
            tokens.append(model.encode(torch.stack(pixels[first : first + batch_size])).cpu())
        return [prompt for image, prompt in read if image is not None], torch.cat(tokens)

    return make


def from_samples(decoder: Decoder, request: Callable[[int], Request], batch_size: int) -> Source:
    """`request` gives the sample of each number."""

    def make(indices: range) -> tuple[Prompts, Tensor]:
        made = []
        for result in decoder.stream(map(request, indices), batch_size=batch_size):
            if result.error is None:
                made.append(result)
            else:
                _log.error("skipped sample %s: %s", indices[result.index], result.error)
        if not made:
            raise BadValue(f"all of samples {indices.start} to {indices[-1]} failed")
        made.sort(key=lambda result: result.index)
        prompts = cast(Prompts, [result.prompt for result in made])
        return prompts, torch.tensor([result.tokens for result in made])

    return make


def _shards(folder: Path, count: int) -> dict[Path, range]:
    parts = (range(first, min(first + SHARD, count)) for first in range(0, count, SHARD))
    return {folder / f"{number:06}.safetensors": part for number, part in enumerate(parts)}


def write(folder: Path, count: int, source: Source, progress: Callable[[int, int], object]) -> int:
    """Writes this rank's share of the missing shards. Returns how many images it had to skip.

    `progress` is called with the images done and their total.
    """
    folder.mkdir(exist_ok=True)
    rank, size = runs.rank_and_size()
    share = list(_shards(folder, count).items())[rank::size]
    missing = {path: part for path, part in share if not path.exists()}
    total = sum(map(len, missing.values()))
    done = 0
    kept = 0
    for path, part in missing.items():
        progress(done, total)
        prompts, tokens = source(part)
        metadata = {"format": str(FORMAT), "prompts": json.dumps(prompts)}
        files.write_tensors(path, {"tokens": tokens.int()}, metadata)
        done += len(part)
        kept += len(prompts)
        progress(done, total)
    return total - kept


def read(folder: Path, count: int) -> tuple[Prompts, Tensor]:
    prompts = []
    tokens = []
    for path in _shards(folder, count):
        tokens.append(runs.read_back(path)["tokens"])
        metadata = checkpoints.read_metadata(path)
        if metadata.get("format") != str(FORMAT):
            raise BadValue(f"{path} is not in a format that this version reads")
        prompts += json.loads(metadata["prompts"])
    return prompts, torch.cat(tokens)
