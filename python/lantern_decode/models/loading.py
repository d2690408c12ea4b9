"""One way to load any supported model."""

from pathlib import Path

import torch

from ..io import checkpoints
from . import llamagen_files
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


def _family(name: str, path: Path) -> str | None:
    """None for LlamaGen."""
    config = checkpoints.read_config(path)
    kind = config.get("model_type")
    if kind is None or (kind == "llama" and ("input_type" in config or "block_size" in config)):
        return None
    if kind == "chameleon":
        lumina = "lumina" in Path(name).name.lower() or "mask_image_logits" in config
        return "lumina" if lumina else "anole"
    if kind not in FAMILIES:
        hint = "; use its conversion to transformers" if kind in ("multi_modality", "Emu3") else ""
        raise ValueError(f"{name} is a {kind} model, and the supported ones are {_SUPPORTED}{hint}")
    return kind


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
    family: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> ImageModel:
    """Loads a model from a path, `owner/repository` or `owner/repository/file`.

    Args:
        vq: the VQGAN that turns tokens into pixels, for LlamaGen, Anole and Lumina-mGPT.
        grid: tokens along a side of the image.
        heads: for a LlamaGen file whose heads are not 64 wide, other than the 3B.
        text_encoder: for LlamaGen's captions. The default is the Flan-T5 of the right width.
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
    path = checkpoints.locate(name, lambda folder: family or _family(str(name), folder))
    family = family or _family(str(name), path)
    model: ImageModel
    if family is None:
        model = llamagen_files.load(path, grid, heads, text_encoder, device, dtype)
    else:
        folder = path if path.is_dir() else path.parent
        model = FAMILIES[family].load(folder, str(name), grid, device, dtype)
    if vq is not None:
        if not model.needs_vq:
            raise ValueError(f"{name} has its own tokenizer, so it takes no vq")
        model.vq = _load_vq(vq, model.codes, device)
    return model
