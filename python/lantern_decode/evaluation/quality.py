"""Metrics of a row's images. Each is measured from the tokens, so it can be added at any time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ..errors import BadValue
from ..io.images import to_image
from ..models.base import ImageModel
from .distances import frechet, precision_and_recall
from .rows import Estimate, mean

BATCH = 32

Prompts = Sequence[int | str]
Network = Callable[[list[Image.Image]], Tensor]


class Metric(NamedTuple):
    key: str  # changes with whatever decides its figures
    columns: tuple[str, ...]
    look: Callable[[list[Image.Image], Prompts], Tensor]  # a batch, to something for each image
    summarise: Callable[[Tensor], Sequence[Estimate]]  # all of those, to a figure a column


def against(reference: Callable[[], Tensor], network: Network, key: str, device: Any) -> Metric:
    """Fréchet distance, precision and recall, against the features that `reference` gives."""

    def summarise(ours: Tensor) -> list[Estimate]:
        theirs = reference()
        return [frechet(ours, theirs), *precision_and_recall(ours.to(device), theirs.to(device))]

    columns = ("distance", "precision", "recall")
    return Metric(key, columns, lambda pictures, _: network(pictures), summarise)


def score(column: str, function: Callable[[list[Image.Image], Prompts], Any], key: str) -> Metric:
    """The mean of a number that `function(images, prompts)` gives for each image."""

    def look(pictures: list[Image.Image], prompts: Prompts) -> Tensor:
        given = function([picture.copy() for picture in pictures], list(prompts))
        try:
            values = torch.tensor([float(value) for value in given], dtype=torch.float64)
        except (TypeError, ValueError):
            values = torch.zeros(0)
        if len(values) != len(pictures) or not values.isfinite().all():
            wanted = f"a finite number for each of its {len(pictures)} images"
            raise BadValue(f"{column} must return {wanted}, not {str(given)[:60]}")
        return values

    return Metric(key, (column,), look, lambda values: [mean(values)])


def batches(pictures: Iterable[Image.Image]) -> Iterator[list[Image.Image]]:
    stream = iter(pictures)
    while batch := list(itertools.islice(stream, BATCH)):
        yield batch


@torch.no_grad()
def pictures_of(model: ImageModel, tokens: Tensor) -> Iterator[Image.Image]:
    height, width = model.image_size()
    together = max(1, min(BATCH, 2**20 // (height * width)))  # about a megapixel at a time
    for part in tokens.split(together):
        yield from map(to_image, model.decode(part.to(model.device, torch.int64)))


@torch.no_grad()
def measure(
    metrics: Sequence[Metric], pictures: Iterable[Image.Image], prompts: Prompts
) -> dict[str, Estimate]:
    """Every metric's figures, in one pass over the pictures."""
    seen: list[list[Tensor]] = [[] for _ in metrics]
    for first, batch in zip(itertools.count(0, BATCH), batches(pictures), strict=False):
        for metric, parts in zip(metrics, seen, strict=True):
            parts.append(metric.look(batch, prompts[first : first + BATCH]))
    figures: dict[str, Estimate] = {}
    for metric, parts in zip(metrics, seen, strict=True):
        figures |= zip(metric.columns, metric.summarise(torch.cat(parts)), strict=True)
    return figures
