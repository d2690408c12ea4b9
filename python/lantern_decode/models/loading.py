"""One way to load any supported model."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..io import checkpoints
from . import llamagen_files
from .assumptions import assume, names_of
from .backbone import Backbone
from .base import ImageModel
from .chameleon import Anole, Lumina
from .emu3 import Emu3
from .janus import Janus
from .vqgan import VQGAN

FAMILIES: dict[str, type[Backbone]] = {
    "anole": Anole,
    "emu3": Emu3,
    "janus": Janus,
    "lumina": Lumina,
}
_SUPPORTED = "LlamaGen, Anole, Lumina-mGPT, Janus-Pro and Emu3"


def _model_type(name: str | Path, config: dict[str, Any]) -> str | None:
    """None for LlamaGen. Raises ValueError for a model of no supported family."""
    kind = config.get("model_type")
    converted = kind == "llama" and ("input_type" in config or "block_size" in config)
    if converted or kind in (None, "c2i", "t2i"):
        return None
    if kind == "chameleon" or kind in FAMILIES:
        return kind
    if kind == "Emu3":
        conversion = "BAAI/Emu3-Gen-hf"
    elif kind == "multi_modality":
        small = config.get("language_config", {}).get("hidden_size") == 2048 or "1B" in str(name)
        conversion = f"deepseek-community/Janus-Pro-{1 if small else 7}B"
    else:
        raise ValueError(f"{name} is a {kind} model, and the supported ones are {_SUPPORTED}")
    raise ValueError(
        f"{name} needs its authors' code to run; use a conversion to transformers, such as "
        f"{conversion}"
    )


def _which_chameleon(names: Sequence[str], config: dict[str, Any]) -> str:
    if "mask_image_logits" in config:  # Lumina-mGPT's trainer adds this
        return "lumina"
    for name in names:
        for family in ("lumina", "anole"):
            if family in name.lower():
                return family
    assume(f"{names[0]} does not record its family; assumed Anole, not Lumina-mGPT", "--family")
    return "anole"


def _check_family(name: str | Path, family: str, config: dict[str, Any]) -> None:
    """Otherwise transformers would load a file's neighbor, or build a 7B model of its defaults."""
    if not config:
        raise ValueError(f"{name} has no config.json of its own; for {family}, name a folder")
    needed = "chameleon" if family in ("anole", "lumina") else family
    if config.get("model_type", needed) != needed:
        raise ValueError(f"{name} is a {config['model_type']} model, so its family is not {family}")


def _load_vq(name: str | Path, codes: int, device: torch.device) -> VQGAN:
    weights = checkpoints.read_weights(checkpoints.locate(name))
    try:
        vq = VQGAN.from_state_dict(weights, device)
    except ValueError as error:
        raise ValueError(f"cannot load {name}: {error}") from None
    if vq.config.codes != codes:
        raise ValueError(f"{name} has {vq.config.codes:,} codes, and the model has {codes:,}")
    return vq


def pick_device(device: torch.device | str | None) -> torch.device:
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.empty(0, device=chosen).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use device {device}: {checkpoints.first_line(error)}") from error


def load_model(
    name: str | Path,
    *,
    vq: str | Path | None = None,
    grid: int | None = None,
    heads: int | None = None,
    text_encoder: str | None = None,
    tokenizer: str | Path | None = None,
    family: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> ImageModel:
    """Loads a model from a path, `owner/repository` or `owner/repository/file`.

    What the checkpoint does not record is assumed, with an `AssumedSetting` warning.

    Args:
        vq: the VQGAN that turns tokens into pixels, for LlamaGen, Anole and Lumina-mGPT.
        grid: tokens along a side of the image.
        heads: for a LlamaGen file whose heads are not 64 wide, other than the 3B.
        text_encoder: for LlamaGen's captions. The default is the Flan-T5 of the right width.
        tokenizer: the folder or hub name of another family's text tokenizer, if not its own.
        family: "anole" or "lumina", which share a class, where the name does not tell.
        device, dtype: by default bf16 on a GPU if there is one, and fp32 on the CPU.
    """
    for option, value in (("grid", grid), ("heads", heads)):
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ValueError(f"{option} must be a positive integer, not {value!r}")
    if family is not None and family not in FAMILIES:
        raise ValueError(f"family must be one of {', '.join(FAMILIES)}, not {family!r}")
    device = pick_device(device)
    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
    path = checkpoints.locate(name, lambda at: _model_type(name, checkpoints.read_config(at)))
    config = checkpoints.read_config(path)
    names, kind = names_of(path, config), _model_type(name, config)
    family = family or (_which_chameleon(names, config) if kind == "chameleon" else kind)
    model: ImageModel
    if family is None:
        if tokenizer is not None:
            raise ValueError("LlamaGen's tokenizer comes with its text encoder; name that instead")
        model = llamagen_files.load(path, names, grid, heads, text_encoder, device, dtype)
    else:
        _check_family(name, family, config)
        folder = path if path.is_dir() else path.parent
        model = FAMILIES[family].load(folder, names, grid, tokenizer, device, dtype)
    if heads not in (None, model.shape.heads):
        warnings.warn(f"heads has no effect: {name} records {model.shape.heads}", stacklevel=2)
    if text_encoder is not None and (family is not None or model.labels):
        warnings.warn("text_encoder has no effect: it is for LlamaGen's captions", stacklevel=2)
    if vq is not None:
        if not model.needs_vq:
            raise ValueError(f"{name} has its own tokenizer, so it takes no vq")
        model.vq = _load_vq(vq, model.codes, device)
    return model
