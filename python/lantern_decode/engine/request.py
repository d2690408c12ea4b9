"""What to draw."""

import dataclasses
import numbers
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import BadType, BadValue
from ..models.base import ImageModel, Prompt

SAMPLING = ("cfg_scale", "temperature", "top_k", "top_p")
_FP32 = torch.finfo(torch.float32)

# Errors that a prompt does not cause, even if they come while one is read.
ENVIRONMENT_ERRORS = (ImportError, OSError, MemoryError, torch.cuda.OutOfMemoryError)


def _scalar(value: Any) -> Any:
    """A scalar from torch or NumPy as Python's. Anything else is left for its own check."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def integer(name: str, value: Any, least: int, most: int) -> int:
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise BadType(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= value <= most:
        raise BadValue(f"{name} must be between {least:,} and {most:,}, not {value}")
    return value


def number(name: str, value: Any, least: float = _FP32.min, most: float = _FP32.max) -> float:
    value = _scalar(value)
    if not isinstance(value, numbers.Real):
        raise BadType(f"{name} must be a number, not {type(value).__name__}")
    if not least <= float(value) <= most:  # NaN fails too
        bounds = "finite" if most == _FP32.max else f"at most {most}"
        lower = "" if least == _FP32.min else f"at least {least} and "
        raise BadValue(f"{name} must be {lower}{bounds}, not {value}")
    return float(value)


def check_seed(seed: Any) -> int:
    seed = _scalar(seed)
    if not isinstance(seed, int) or not -(2**63) <= seed < 2**64:
        raise BadValue(f"a seed must be a 64-bit integer, signed or unsigned, not {seed!r}")
    return seed


def _check_setting(name: str, value: Any) -> float:
    if name == "top_k":
        return min(integer(name, value, -1, 2**63 - 1), 2**30)
    if name == "cfg_scale":
        return number(name, value)
    value = number(name, value, 0, 1 if name == "top_p" else _FP32.max)
    if name == "top_p" and value == 0:
        raise BadValue("top_p must be above 0 and at most 1, not 0")
    return value and max(value, _FP32.tiny)  # fp32 must not round it to 0


def check_sampling(given: dict[str, Any]) -> dict[str, Any]:
    """The settings of SAMPLING that are not None, as the numbers that the kernels take."""
    return {name: _check_setting(name, x) for name, x in given.items() if x is not None}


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
        checked["prompt"] = _scalar(self.prompt)
        if self.seed is not None:
            checked["seed"] = check_seed(self.seed)
        if self.prefix is not None:
            try:
                if getattr(self.prefix, "ndim", 1) != 1:
                    raise TypeError
                checked["prefix"] = tuple(operator.index(token) for token in self.prefix)
            except TypeError:
                raise BadType("prefix must be a flat list of integer tokens") from None
        for name, value in checked.items():
            object.__setattr__(self, name, value)


class Job(NamedTuple):
    number: int  # its index in the input
    request: Request  # with every setting filled in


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
        raise BadValue("a negative prompt has no effect at a guidance scale of 1")
    kept = kept_tokens(request)
    if len(kept) > model.length:
        raise BadValue(f"prefix has {len(kept):,} tokens, and an image only {model.length:,}")
    forced = [-1] * len(kept) if model.forced is None or not kept else model.forced.tolist()
    for position, (token, needed) in enumerate(zip(kept, forced, strict=False)):
        if not (token == needed if needed >= 0 else 0 <= token < model.codes):
            wanted = needed if needed >= 0 else f"between 0 and {model.codes - 1}"
            raise BadValue(f"token {position} of prefix must be {wanted}, not {token}")
