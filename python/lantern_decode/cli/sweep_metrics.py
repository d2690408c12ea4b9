"""The flags that choose a sweep's metrics, and the reference that its rows are compared with."""

import functools
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from ..evaluation import features, quality
from ..evaluation.quality import Metric
from ..io import checkpoints, files, fingerprints, images, runs
from ..models.base import ImageModel
from . import options, plugins


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("metrics").add_argument
    add("--reference", type=Path, metavar="DIR", help="real images (default: plain sampling)")
    add("--features", default="facebook/dinov2-small", help="a vision model, or inception for FID")
    add("--feature-size", type=options.positive, help="pixels that it sees (default: its own)")
    add("--clip", default="openai/clip-vit-base-patch32", help="scores captions; none turns it off")
    add("--score", nargs="+", action="extend", default=[], metavar="FILE.py:NAME",
        help="your own function of images and prompts, which gives a number an image")  # fmt: skip


def _features(args: Namespace, device: torch.device) -> tuple[quality.Network, list[object]]:
    if args.features == "inception":
        return features.Inception(device), ["inception"]
    network = features.Pooled(args.features, args.feature_size, device)
    return network, [fingerprints.of_checkpoint(args.features), args.feature_size]


def choose(
    args: Namespace,
    model: ImageModel,
    references: Sequence[Path],
    contents: str | None,
    plain_tokens: Callable[[], Tensor],
) -> dict[str, Metric]:
    """By name. Without `references`, whose digest is `contents`, `plain_tokens` stand for them."""
    network, what = _features(args, model.device)
    key, cache = runs.digest([*what, contents]), args.out / "rows/reference.safetensors"

    @functools.cache
    def reference() -> Tensor:
        with FileLock(cache.with_name(".lock")):  # under torchrun, the first to need it makes it
            return read_or_make()

    def read_or_make() -> Tensor:
        if cache.exists():
            found = runs.read_back(cache)["features"]
            if checkpoints.read_metadata(cache).get("key") == key:
                return found
        read = (images.read(path, model.side()) for path in references)
        pictures = filter(None, read) if references else quality.pictures_of(model, plain_tokens())
        found = torch.cat([torch.zeros(0), *map(network, quality.batches(pictures))])
        if len(found) < 2:
            raise ValueError(f"{args.reference} must hold at least 2 readable images")
        files.write_tensors(cache, {"features": found}, {"key": key})
        return found

    chosen = {"distance": quality.against(reference, network, key, model.device)}
    if not model.labels and args.clip != "none":
        clip = features.ClipScore(args.clip, model.device)
        clip_key = fingerprints.of_checkpoint(args.clip)
        chosen["clip_score"] = quality.score("clip_score", clip, clip_key)
    for given in dict.fromkeys(args.score):
        name, function, own_key = plugins.load(given, "--score")
        if not callable(function) or f"score_{name}" in chosen:
            raise ValueError(f"--score {given}: it must be a function, with a name of its own")
        chosen[f"score_{name}"] = quality.score(f"score_{name}", function, own_key)
    return chosen
