"""A run's model: first its outline, then its fingerprints, and last its weights."""

import functools
import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import BadType, BadValue
from ..io import fingerprints, runs
from ..models import builtin
from ..models.base import ImageModel
from ..models.eagle import Eagle, load_drafter
from ..models.loading import load_model, outline_model, pick_device, pick_dtype
from .run_folder import Settings


@dataclass(frozen=True)
class ModelFiles:
    """`load_model`'s arguments. A job loads the weights once nothing is left to refuse."""

    name: str | Path
    _: KW_ONLY
    vq: str | Path | None = None
    grid: int | tuple[int, int] | None = None
    heads: int | None = None
    text_encoder: str | None = None
    tokenizer: str | Path | None = None
    family: str | None = None
    device: torch.device | str | None = None
    dtype: torch.dtype | str | None = None


Model = ModelFiles | str | Path


def as_files(model: Model) -> ModelFiles:
    if isinstance(model, (str, Path)):
        return ModelFiles(model)
    if not isinstance(model, ModelFiles):
        kind = type(model).__name__
        raise BadType(f"a run knows its model by its files: give a name or ModelFiles, not {kind}")
    return model


def device_of(files: ModelFiles) -> torch.device:
    """Under torchrun, each process has a GPU of its own."""
    if files.device in (None, "cuda") and torch.cuda.is_available():
        return pick_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    return pick_device(files.device)


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


class RunModel:
    """What `files` leaves open is as the run has `recorded` it. `pixels`: the run needs a VQGAN.

    Attributes:
        outline: the model without its weights, which can check prompts and settings.
    """

    def __init__(
        self,
        files: ModelFiles,
        recorded: Settings,
        drafter: str | Path | None = None,
        *,
        pixels: bool = True,
    ) -> None:
        self.files = files
        self.drafter_name = drafter
        self.pixels = pixels
        self.pinned = recorded.get("pinned") or {}
        self.device = device_of(files)
        self.dtype = pick_dtype(files.dtype or recorded.get("dtype"), self.device)
        self.path, self.vq = builtin.model_files(files.name, files.vq)

        names = ("vq", "grid", "heads", "text_encoder", "tokenizer", "family")
        given: dict[str, Any] = {name: getattr(files, name) for name in names}
        stored = {name: given[name] or recorded.get(name) for name in ("grid", "heads", "family")}
        try:
            self.arguments = given | stored
            self.outline = outline_model(files.name, **self.arguments)
        except BadValue:
            if self.arguments == given:
                raise
            self.arguments = given  # it is another model, and the folder will say so
            self.outline = outline_model(files.name, **given)
        likely = getattr(getattr(self.outline, "captions", None), "likely", None)
        if recorded.get("text_encoder") and likely and not self.text_encoder:
            self.arguments["text_encoder"] = likely  # its fingerprint tells whether it is the one
            self.outline = outline_model(files.name, **self.arguments)
        if pixels and self.outline.needs_vq and self.vq is None:
            raise BadValue(f"{files.name} needs --vq, the VQGAN file that goes with it")

    def outlined(self) -> Settings:
        """The settings that are known without any weights."""
        return {
            "family": type(self.outline).__name__,
            "grid": self.outline.grid,
            "heads": self.outline.shape.heads,
            "dtype": dtype_name(self.dtype),
        }

    @property
    def text_encoder(self) -> str | None:
        return getattr(getattr(self.outline, "captions", None), "name", None)

    @functools.cached_property
    def drafter_fingerprint(self) -> str | None:
        """Also refuses a drafter that does not fit the model."""
        if self.drafter_name is None:
            return None
        load_drafter(self.drafter_name, self.outline)
        return fingerprints.of_checkpoint(builtin.drafter_folder(self.drafter_name))

    @functools.cached_property
    def fingerprints(self) -> Settings:
        """This downloads the files, the smallest first."""
        vq = fingerprints.of_checkpoint(self.vq) if self.pixels and self.vq else None
        tokenizer = getattr(self.outline, "tokenizer", None)
        return {
            "vq": vq,
            "tokenizer": tokenizer and runs.digest(sorted(tokenizer.get_vocab().items())),
            "model": fingerprints.of_checkpoint(self.path),
            "text_encoder": self.text_encoder and fingerprints.of_checkpoint(self.text_encoder),
        }

    @functools.cached_property
    def loaded(self) -> ImageModel:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        model = load_model(self.files.name, device=self.device, dtype=self.dtype, **self.arguments)
        if self.pinned.get("keeps_outer_spaces"):
            model.strips_prompts = False  # type: ignore[assignment]
        return model

    @functools.cached_property
    def drafter(self) -> Eagle | None:
        return None if self.drafter_name is None else load_drafter(self.drafter_name, self.loaded)

    def settings(self) -> Settings:
        """All that identify the model."""
        return self.fingerprints | self.outlined()
