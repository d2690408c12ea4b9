"""What `lantern demo` measures: three ways to draw an image, and three acceptance rules."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from PIL import Image

from ..decoder import Decoder
from ..method import Method
from ..models.base import ImageModel
from ..models.eagle import load_drafter
from . import CFG_SCALE, CLASSES, loops
from .gpt import GPT

_LABELS = range(len(CLASSES))
_RULES = {
    "Exact, no drafter": (False, Method(nodes=16)),
    "Exact": (True, Method(nodes=16)),
    "BoundedTV, delta 0.4": (True, Method(rule="bounded", delta=0.4, k=64)),
    "LANTERN, delta 0.4": (True, Method(rule="lantern", delta=0.4, k=64)),
}


class Speed(NamedTuple):
    name: str
    seconds: float  # for an image's tokens
    speed_up: float  # over the first way, as a mean over images
    error: float  # the standard error of that mean
    tokens_a_step: float


class Drawn(NamedTuple):
    name: str
    tokens_a_step: float
    images: list[Image.Image]  # one for each class


def speeds(model: ImageModel, seed: int) -> list[Speed]:
    """Draws each class in every way, interleaved so that a busy machine slows all alike."""
    ordinary = GPT(device=model.device)
    decoder = Decoder(model, cfg_scale=CFG_SCALE)

    def looped(loop: Callable[..., loops.Sampled]) -> Callable[[int], int]:
        def draw(label: int) -> int:
            sampled = loop(ordinary, label, seed + label, CFG_SCALE)
            sampled.tokens.cpu()  # waits for the device
            return sampled.steps

        return draw

    ways: dict[str, Callable[[int], int]] = {
        "An ordinary PyTorch loop": looped(loops.ordinary),
        "That loop with lk.Speculator": looped(loops.speculative),
        "lantern_decode's Decoder": lambda x: decoder.generate([x], seed=seed + x)[0].steps,
    }
    for way in ways.values():  # compiles, captures and chooses a size
        way(0)
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    steps = dict.fromkeys(ways, 0)
    for label in _LABELS:
        for name, way in ways.items():
            began = time.perf_counter()
            steps[name] += way(label)
            seconds[name].append(time.perf_counter() - began)

    found = []
    baseline = next(iter(seconds.values()))
    for name, times in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(baseline, times, strict=True)]
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        tokens = len(times) * model.length / steps[name]
        found.append(Speed(name, statistics.mean(times), statistics.mean(ratios), error, tokens))
    return found


def rules(model: ImageModel, seed: int) -> Iterator[Drawn]:
    drafter = load_drafter("demo", model)
    for name, (drafted, method) in _RULES.items():
        decoder = Decoder(model, drafter if drafted else None, method=method, cfg_scale=CFG_SCALE)
        results = decoder.generate(_LABELS, seed=seed, batch_size=len(_LABELS))
        tokens = len(results) * model.length / sum(result.steps for result in results)
        yield Drawn(name, tokens, [result.image for result in results])
