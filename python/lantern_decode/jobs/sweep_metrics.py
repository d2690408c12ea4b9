"""A sweep's metrics, and the reference that its rows are compared with."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock
from PIL import Image
from torch import Tensor

from ..errors import BadValue
from ..evaluation import features, quality
from ..evaluation.quality import Metric
from ..io import checkpoints, files, fingerprints, runs
from ..method import Own
from . import limits

REFERENCE = "reference.safetensors"  # in rows/


@dataclass(frozen=True)
class Metrics:
    """What a sweep measures.

    Attributes:
        reference: real images, as a folder or an npz. None is a second sample of plain decoding.
        features: a vision model in transformers, or "inception" for FID.
        feature_size: the pixels along a side that it sees. None is its own size.
        clip: the CLIP model that scores captions. None turns that off.
        scores: your own functions of images and prompts, from `load_own`.
    """

    reference: str | os.PathLike[str] | None = None
    features: str = "facebook/dinov2-small"
    feature_size: int | None = None
    clip: str | None = "openai/clip-vit-base-patch32"
    scores: Sequence[Own] = ()

    def __post_init__(self) -> None:
        limits.check("--feature-size", self.feature_size, limits.PIXELS)
        names = [_column(score) for score in dict.fromkeys(self.scores)]
        if len(set(names)) < len(names) or not all(callable(x.value) for x in self.scores):
            raise BadValue("each --score must be a function, with a name of its own")
        for score in self.scores:
            score.check_takes("score", "images", "prompts")


def _column(score: Own) -> str:
    return f"score_{score.key.partition('@')[0]}"


def _features(metrics: Metrics, device: torch.device) -> tuple[quality.Network, list[object]]:
    """The network, and what identifies it."""
    if metrics.features == "inception":
        return features.Inception(device), ["inception"]
    network = features.Pooled(metrics.features, metrics.feature_size, device)
    return network, [fingerprints.of_checkpoint(metrics.features), metrics.feature_size]


def load(
    metrics: Metrics,
    device: torch.device,
    captions: bool,
    folder: Path,
    contents: str | None,
    pictures: Callable[[], Iterable[Image.Image]],
) -> dict[str, Metric]:
    """By name. `pictures` gives the reference, whose digest is `contents`, when a row needs it."""
    network, identity = _features(metrics, device)
    key = runs.digest([*identity, contents])
    cache = folder / REFERENCE

    @functools.cache
    def reference() -> Tensor:
        with FileLock(folder / ".lock"):  # under torchrun, the first to need it makes it
            return read_or_make()

    def read_or_make() -> Tensor:
        if cache.exists():
            found = runs.read_back(cache)["features"]
            if checkpoints.read_metadata(cache).get("key") == key:
                return found
        found = torch.cat([torch.zeros(0), *map(network, quality.batches(pictures()))])
        if len(found) < 2:
            raise BadValue(f"{metrics.reference} must hold at least 2 readable images")
        files.write_tensors(cache, {"features": found}, {"key": key})
        return found

    chosen = {"distance": quality.against(reference, network, key, device)}
    if captions and metrics.clip:
        clip = features.ClipScore(metrics.clip, device)
        clip_key = fingerprints.of_checkpoint(metrics.clip)
        chosen["clip_score"] = quality.score("clip_score", clip, clip_key)
    for score in metrics.scores:
        chosen[_column(score)] = quality.score(_column(score), score.value, score.key)
    return chosen
