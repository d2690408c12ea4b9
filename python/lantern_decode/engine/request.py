"""What to draw."""

import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from lantern_kernels.ops import settings

from ..models.base import ImageModel, Prompt

SAMPLING = ("cfg_scale", "temperature", "top_k", "top_p")
_ROW = torch.zeros(1, 1, 1, device="cpu")


def whole(value: Any) -> Any:
    """3.0 as 3, from Python, torch or NumPy. Anything else is left for its own check."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def check_seed(seed: Any) -> int:
    seed = whole(seed)
    if not isinstance(seed, int) or not -(2**63) <= seed < 2**63:
        raise ValueError(f"a seed must be a 64-bit integer, not {seed!r}")
    return seed


def check_sampling(given: dict[str, Any]) -> dict[str, Any]:
    """The settings of SAMPLING that are not None, as the numbers that the kernels take."""
    found = {
        name: value.item() if getattr(value, "shape", None) in ((), (1,)) else value
        for name, value in given.items()
        if value is not None
    }
    for name, value in found.items():
        if not isinstance(value, (int, float)):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    neutral: dict[str, Any] = {"cfg_scale": 1, "temperature": 1, "top_k": 0, "top_p": 1}
    checked = settings.target(_ROW, _ROW, token_range=None, **neutral | found)._asdict()
    return {name: int(checked[name]) if name == "top_k" else checked[name] for name in found}


@dataclass(frozen=True)
class Request:
    """One image. A setting of None takes the decoder's.

    Attributes:
        prompt: a class label or a caption.
        negative_prompt: what guidance steers away from, for a model that reads captions.
        prefix: the image's first tokens, which are kept. `model.tokenize` gives a picture's.
    """

    prompt: Prompt
    _: KW_ONLY
    seed: int | None = None
    cfg_scale: float | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    negative_prompt: Prompt | None = None
    prefix: Sequence[int] | Tensor | None = None

    def __post_init__(self) -> None:
        checked = check_sampling({name: getattr(self, name) for name in SAMPLING})
        checked["prompt"] = whole(self.prompt)
        if self.seed is not None:
            checked["seed"] = check_seed(self.seed)
        if self.prefix is not None:
            try:
                if getattr(self.prefix, "ndim", 1) != 1:
                    raise TypeError
                checked["prefix"] = tuple(operator.index(token) for token in self.prefix)
            except TypeError:
                raise TypeError("prefix must be a flat list of integer tokens") from None
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def complete(request: Request, defaults: dict[str, Any]) -> Request:
    """`request` with `defaults` wherever it has None."""
    missing = {name: value for name, value in defaults.items() if getattr(request, name) is None}
    return dataclasses.replace(request, **missing)


def kept_tokens(request: Request) -> list[int]:
    return [] if request.prefix is None else [int(token) for token in request.prefix]


def check(request: Request, model: ImageModel) -> None:
    """Raises ValueError unless `model` can draw a complete `request`."""
    model.check(request.prompt)
    model.check_negative(request.negative_prompt)
    if (
        request.cfg_scale == 1
        and model.negatives([request.prompt], [request.negative_prompt])[0] is not None
    ):
        raise ValueError("a negative prompt has no effect at a guidance scale of 1")
    kept = kept_tokens(request)
    if len(kept) > model.length:
        raise ValueError(f"prefix has {len(kept):,} tokens, and an image only {model.length:,}")
    forced = [-1] * len(kept) if model.forced is None or not kept else model.forced.tolist()
    for position, (token, needed) in enumerate(zip(kept, forced, strict=False)):
        if not (token == needed if needed >= 0 else 0 <= token < model.codes):
            wanted = needed if needed >= 0 else f"between 0 and {model.codes - 1}"
            raise ValueError(f"token {position} of prefix must be {wanted}, not {token}")
