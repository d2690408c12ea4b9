"""One way to load any supported model. Everything is checked before weights are read."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import demo
from ..errors import BadValue
from ..extras import need
from ..io import checkpoints, hub
from . import builtin, chameleon, llamagen_files, products
from .backbone import Backbone
from .base import ImageModel
from .captions import Captions
from .emu3 import Emu3
from .grids import Grid, check_grid, square
from .janus import Janus
from .llamagen import LlamaGen
from .llamagen_settings import PUBLISHED
from .tokenizers import load_tokenizer
from .vqgan import VQGAN

FAMILIES: dict[str, type[Backbone]] = {
    "anole": chameleon.Anole,
    "emu3": Emu3,
    "janus": Janus,
    "lumina": chameleon.Lumina,
}
DTYPES = {
    "int16": torch.int16,
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
_SUPPORTED = "LlamaGen, Anole, Lumina-mGPT, Janus-Pro and Emu3"
_META = torch.device("meta")


class _Options(NamedTuple):
    """`load_model`'s arguments."""

    name: str | Path
    vq: str | Path | None
    grid: Grid | None
    heads: int | None
    text_encoder: str | Path | None
    tokenizer: str | Path | None
    family: str | None


class _Outline(NamedTuple):
    model: LlamaGen | Backbone  # with no weights
    checkpoint: llamagen_files.Checkpoint | None = None  # if one had to be opened


def pick_device(device: torch.device | str | None) -> torch.device:
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        chosen = torch.empty(0, device=chosen).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BadValue(f"cannot use device {device}: {checkpoints.first_line(error)}") from error
    if chosen.type == "meta":
        raise BadValue("cannot use device meta: it holds no values")
    return chosen


def pick_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    """The dtype of this name, or the device's default."""
    if dtype is None:
        return products.default_dtype(device)
    if dtype is torch.float64:  # for `states` and `head` as a reference; no decoder takes it
        return torch.float64
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise BadValue(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    products.packs(device, DTYPES[name])  # refuses int16 where it cannot run
    return DTYPES[name]


def _checked(options: _Options) -> _Options:
    """In their one form, as far as they can be checked without the model's files."""
    heads = options.heads
    if heads is not None and (type(heads) is not int or heads < 1):
        raise BadValue(f"heads must be a positive integer, not {heads!r}")
    family = None if options.family is None else str(options.family).lower()
    if family not in (None, "llamagen", *FAMILIES):
        raise BadValue(f"family must be one of {', '.join(FAMILIES)}, not {options.family!r}")
    grid = None if options.grid is None else check_grid(options.grid)
    name, vq = builtin.model_files(options.name, options.vq)
    if vq is not None:
        hub.check_exists(vq)
    return options._replace(name=name, vq=vq, grid=grid, family=family)


def _model_type(name: str | Path, config: dict[str, Any]) -> str:
    """Raises BadValue for a model of no supported family."""
    kind = config.get("model_type")
    converted = kind == "llama" and ("input_type" in config or "block_size" in config)
    if converted or kind in (None, "c2i", "t2i"):
        return "llamagen"
    if kind in ("chameleon", "emu3", "janus"):
        return kind
    if kind == "Emu3":
        conversion = "BAAI/Emu3-Gen-hf"
    elif kind == "multi_modality":
        small = config.get("language_config", {}).get("hidden_size") == 2048 or "1B" in str(name)
        conversion = f"deepseek-community/Janus-Pro-{1 if small else 7}B"
    else:
        raise BadValue(f"{name} is a {kind} model, and the supported ones are {_SUPPORTED}")
    raise BadValue(
        f"{name} needs its authors' code to run; use a conversion to transformers, such as "
        f"{conversion}"
    )


def _outline_llamagen(options: _Options) -> _Outline:
    if options.tokenizer is not None:
        raise BadValue("LlamaGen's tokenizer comes with its text encoder; name that instead")
    grid = None if options.grid is None else square(options.grid, "LlamaGen")
    entry = PUBLISHED.get(str(options.name))
    checkpoint = None
    if entry and not Path(options.name).exists():
        model = llamagen_files.published(entry, grid, options.heads)
    else:  # only its weights tell its shape
        checkpoint = llamagen_files.Checkpoint(hub.locate(options.name), grid, options.heads)
        model = checkpoint.model
    if not model.labels:
        model.captions = Captions(options.text_encoder, *model.caption, _META)
    return _Outline(model, checkpoint)


def _outline_backbone(options: _Options, path: Path, config: dict[str, Any]) -> Backbone:
    name = options.name
    family = options.family
    grid = options.grid
    if not config:  # transformers would load a file's neighbor, or build a 7B model of its defaults
        raise BadValue(f"{name} has no config.json of its own; for {family}, name a folder")
    needed = "chameleon" if family in ("anole", "lumina") else family
    kind = str(config.get("model_type", needed))
    if needed not in (None, kind):
        raise BadValue(f"{name} is a {kind} model, so its family is not {family}")
    folder = checkpoints.folder_of(path)
    if kind == "chameleon":
        kind, grid = chameleon.settle(folder, config, family, grid)
    need("transformers", "transformers", "5.17", what=FAMILIES[kind].__name__)
    source = hub.locate_small_files(options.tokenizer) if options.tokenizer else folder
    tokenizer = load_tokenizer(
        checkpoints.folder_of(source),
        str(options.tokenizer or name),
        remedy=", or name that model with --tokenizer",
    )
    model = FAMILIES[kind].outline(folder, tokenizer, grid)
    if model.length >= model.positions:
        raise BadValue(
            f"this grid makes an image of {model.length:,} tokens, and {name} has "
            f"{model.positions:,} positions; give a smaller --grid"
        )
    if options.heads not in (None, model.shape.heads):
        raise BadValue(f"{name} has {model.shape.heads} heads, not {options.heads}; drop --heads")
    return model


def _outline(options: _Options) -> _Outline:
    path = hub.locate_small_files(options.name)
    config = checkpoints.read_config(path)
    if _model_type(options.name, config) == "llamagen" and options.family in (None, "llamagen"):
        outline = _outline_llamagen(options)
    else:
        outline = _Outline(_outline_backbone(options, path, config))
    if options.vq is not None and not outline.model.needs_vq:
        raise BadValue(f"{options.name} has its own pixel decoder, so it takes no vq")
    if options.text_encoder is not None and getattr(outline.model, "captions", None) is None:
        warnings.warn("text_encoder has no effect: it is for LlamaGen's captions", stacklevel=3)
    return outline


def _load_vq(name: str | Path, codes: int, device: torch.device) -> VQGAN:
    weights = checkpoints.read_weights(hub.locate(name))
    try:
        vq = VQGAN.from_state_dict(weights, device)
    except BadValue as error:
        raise BadValue(f"cannot load {name}: {error}") from None
    if vq.config.codes != codes:
        raise BadValue(f"{name} has {vq.config.codes:,} codes, and the model has {codes:,}")
    return vq


def outline_model(
    name: str | Path,
    *,
    vq: str | Path | None = None,
    grid: Grid | None = None,
    heads: int | None = None,
    text_encoder: str | Path | None = None,
    tokenizer: str | Path | None = None,
    family: str | None = None,
) -> ImageModel:
    """What `load_model` would return, on the meta device and without its VQGAN.

    It has the model's sizes and defaults, and checks prompts. No weights are loaded, and only an
    unpublished LlamaGen's are downloaded, since nothing else tells its shape.
    """
    options = _checked(_Options(name, vq, grid, heads, text_encoder, tokenizer, family))
    model = _outline(options).model
    if builtin.is_demo(name):
        model.cfg_scale = demo.CFG_SCALE
    return model


def load_model(
    name: str | Path,
    *,
    vq: str | Path | None = None,
    grid: Grid | None = None,
    heads: int | None = None,
    text_encoder: str | Path | None = None,
    tokenizer: str | Path | None = None,
    family: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
) -> ImageModel:
    """Loads a model from a path, `owner/repository[@revision][/file]`, or "demo".

    A setting that is neither given nor known is refused with its likely value.

    Args:
        vq: the VQGAN that turns tokens into pixels, for LlamaGen, Anole and Lumina-mGPT.
        grid: tokens along a side of the image, or (rows, columns) for Lumina-mGPT and Emu3.
        heads: attention heads, for a LlamaGen file that does not record them.
        text_encoder: for LlamaGen's captions. The default is Flan-T5-XL, if its width fits.
        tokenizer: the folder or hub name of another family's text tokenizer, if not its own.
        family: "anole" or "lumina", which share a class, where the checkpoint does not tell.
        device, dtype: by default bf16 on a GPU if there is one. On a CPU, int16 where that is the
            faster, and otherwise fp32. int16 is for the products alone: the rest is in fp32.
    """
    device = pick_device(device)
    dtype = pick_dtype(dtype, device)
    options = _checked(_Options(name, vq, grid, heads, text_encoder, tokenizer, family))
    outline, checkpoint = _outline(options)
    vqgan = None if options.vq is None else _load_vq(options.vq, outline.codes, device)
    model: LlamaGen | Backbone
    if isinstance(outline, LlamaGen):
        if checkpoint is None:
            side = outline.grid_size[0]
            checkpoint = llamagen_files.Checkpoint(
                hub.locate(options.name), side, outline.shape.heads
            )
        model = checkpoint.load(device, dtype)
        if not model.labels:
            model.captions = Captions(text_encoder, *model.caption, device)
    else:
        folder = checkpoints.folder_of(hub.locate(options.name))
        model = outline.load(folder, outline.tokenizer, outline.grid, device, dtype)
    model.vq = vqgan
    if builtin.is_demo(name):
        model.cfg_scale = demo.CFG_SCALE
    return model
