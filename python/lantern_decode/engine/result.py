"""What was drawn."""

import functools
from dataclasses import InitVar, dataclass, field, replace
from typing import Any

import torch
from PIL import Image

from ..errors import BadValue, Refusal
from ..io.images import to_image
from ..models.base import ImageModel, Prompt
from .request import Job


@dataclass(frozen=True)
class Result:
    """One image. Results are equal if their seeds and tokens are, however they were drafted.

    Attributes:
        tokens: the codes, and one id for each forced token. A request's prefix is included.
        steps: forward passes of the model, the prompt's included.
        relaxed: tokens that the exact rule would have rejected.
        index: the request's index in the input.
        nodes: for each step, the path that it accepted through its tree, from the root, 0.
        log_probs: with `Decoder(log_probs=True)`, the logarithm of each generated token's
            probability under `lantern_kernels.distribution`.
        error: None, or why there is no image. `tokens` is then empty.
        truncated: whether the caption or the negative prompt was cut to the model's limit.
    """

    prompt: Prompt = field(compare=False)
    seed: int
    tokens: list[int] = field(repr=False)
    steps: int = field(compare=False)
    relaxed: int = field(compare=False)
    _model: InitVar[ImageModel | None] = None  # no field, so that `asdict` leaves it out
    index: int = field(default=0, compare=False)
    nodes: list[list[int]] = field(default_factory=list, repr=False, compare=False)
    log_probs: list[float] | None = field(default=None, repr=False, compare=False)
    error: str | None = None
    truncated: bool = field(default=False, compare=False)

    def __post_init__(self, _model: ImageModel | None) -> None:
        self.__dict__["_model"] = _model

    @property
    def accepted(self) -> list[int]:
        """How many tokens each step emitted. They sum to the tokens generated."""
        return [len(path) for path in self.nodes]

    @functools.cached_property
    def image(self) -> Image.Image:
        """Decoded when first asked for."""
        model = self.__dict__["_model"]
        if self.error is not None:
            raise BadValue(f"request {self.index} has no image: {self.error}")
        if model is None:
            raise BadValue("this result was copied from a model that has no pixel decoder")
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            return to_image(model.decode(torch.tensor([self.tokens], device=model.device))[0])

    def __copy__(self) -> "Result":
        return replace(self)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a deep copy holds the picture in place of the model."""
        model = self.__dict__["_model"]
        state = self.__dict__ | {"_model": None}
        if model is not None and self.error is None and not (model.needs_vq and model.vq is None):
            state["image"] = self.image
        return state


def failure(job: Job, error: str | Exception) -> Result:
    if isinstance(error, Exception) and not isinstance(error, (Refusal, ValueError)):
        error = f"the model could not read the prompt: {type(error).__name__}: {error}"
    assert job.request.seed is not None
    return Result(
        job.request.prompt, job.request.seed, [], 0, 0, index=job.number, error=str(error)
    )


def finished(
    job: Job,
    model: ImageModel,
    tokens: list[int],
    path: list[int],
    relaxed: int,
    log_probs: list[float] | None,
) -> Result:
    """`path` has the node that each generated token followed, and so 0 where a step began."""
    nodes: list[list[int]] = []
    for node in path:
        if node == 0:
            nodes.append([])
        nodes[-1].append(node)
    request = job.request
    assert request.seed is not None
    prompts = [x for x in (request.prompt, request.negative_prompt) if x is not None]
    return Result(
        request.prompt,
        request.seed,
        tokens,
        len(nodes),
        relaxed,
        model,
        index=job.number,
        nodes=nodes,
        log_probs=log_probs,
        truncated=any(map(model.truncates, prompts)),
    )
