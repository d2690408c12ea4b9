"""LlamaGen's own checkpoints, and LANTERN's conversions of them to transformers' names."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..io import checkpoints
from .assumptions import AssumedSetting, assume, grid_in, guess_grid
from .base import Shape
from .captions import Captions
from .layers import LLAMAGEN_KEYS, TRANSFORMERS_KEYS, split_blocks, stack_blocks
from .llamagen import LlamaGen

_CONVERTED = {"tok_embeddings.weight": "embed_tokens.weight", "output.weight": "lm_head.weight"}
_PIXELS = (256, 384, 448, 512)  # the sizes that its trainer offers
_HEADS = {  # of LlamaGen's sizes from B to 7B, by their layers and width
    (12, 768): 12, (24, 1024): 16, (36, 1280): 20, (48, 1536): 24,
    (22, 2048): 32, (48, 2560): 40, (24, 3200): 32, (32, 4096): 32,
}  # fmt: skip


class _Weights:
    """A file's weights, under its own layout's names, less any prefix that they share."""

    def __init__(self, saved: Mapping[str, Tensor]) -> None:
        if any("q_normalization" in key for key in saved):
            raise ValueError(
                "it is in Meta's layout for Chameleon; use a conversion to transformers, such as "
                "leloy/Anole-7b-v0.1-hf"
            )
        self.converted = any("self_attn." in key for key in saved)
        self.layout = TRANSFORMERS_KEYS if self.converted else LLAMAGEN_KEYS
        self.prefix = next((key.split("layers.0.")[0] for key in saved if "layers.0." in key), "")
        self.all = {key.removeprefix(self.prefix): value for key, value in saved.items()}
        self.table = self.all.get("freqs_cis")  # the rotary table, [slots, head_dim / 2, 2]
        self.all = {k: v for k, v in self.all.items() if not k.endswith(("freqs_cis", "inv_freq"))}

    def key(self, ours: str) -> str:
        return _CONVERTED.get(ours, ours) if self.converted else ours

    def spell(self, key: str) -> str:
        return key if key == "lm_head.weight" else self.prefix + key

    def size(self, ours: str) -> torch.Size:
        """The shape of a matrix. Raises KeyError, with the file's name for it, if it is absent."""
        key = self.key(ours)
        if key not in self.all or self.all[key].ndim != 2:
            raise KeyError(self.spell(key))
        return self.all[key].shape

    def stacked(self, model: LlamaGen) -> dict[str, Tensor]:
        """Under the names that `model` has. A wrong weight is reported under the file's."""
        wanted = split_blocks(model.state_dict(), self.layout, model.shape)
        checkpoints.check_shapes(self.all, {self.key(k): v for k, v in wanted.items()}, self.spell)
        return stack_blocks({key: self.all[self.key(key)] for key in wanted}, self.layout)


def _config(path: Path, width: int) -> dict[str, Any]:
    """Weights under any name take the config.json beside them, if it is of such a model."""
    if config := checkpoints.read_config(path):
        return config
    try:
        config = checkpoints.read_config(path.parent) if path.is_file() else {}
    except ValueError:
        return {}
    if config.get("hidden_size", config.get("dim", width)) != width:
        return {}
    if grid_in(path.stem, _PIXELS) not in (0, _recorded_grid(config)):  # it is another file's
        config |= dict.fromkeys(("grid", "block_size", "image_size"))
    return config


def _number(settings: Mapping[str, Any], *keys: str) -> int:
    """The first of `keys` that is recorded as a whole number or a square's two sides, or 0."""
    for key in keys:
        if found := re.fullmatch(r"(\d+)(\.0)?|[\[(](\d+), \3[\])]", str(settings.get(key))):
            return int(found[1] or found[3])
    return 0


def _recorded_grid(settings: Mapping[str, Any]) -> int:
    if grid := _number(settings, "grid"):
        return grid
    if (tokens := _number(settings, "block_size")) and math.isqrt(tokens) ** 2 == tokens:
        return math.isqrt(tokens)
    return _number(settings, "image_size") // (_number(settings, "downsample_size") or 16)


def _settle(flag: str, given: int | None, recorded: int, name: str) -> int:
    if given and recorded and given != recorded:
        message = f"{name} records {flag} {recorded}, but --{flag} {given} was given and is used"
        warnings.warn(message, AssumedSetting, stacklevel=2)
    return given or recorded


def _guess_heads(layers: int, width: int, name: str) -> int:
    if (layers, width) in _HEADS:
        return _HEADS[layers, width]
    if width % 64:
        raise ValueError(
            f"it does not store how many heads share its width of {width}; give --heads"
        )
    heads = 32 if width == 3200 else width // 64
    assume(f"{name} does not record its heads; assumed {heads}", "--heads")
    return heads


def _build(
    weights: _Weights,
    settings: Mapping[str, Any],
    names: Sequence[str],
    grid: int | None,
    heads: int | None,
) -> LlamaGen:
    vocabulary, width = weights.size("tok_embeddings.weight")
    inner = weights.size(f"layers.0.{weights.layout['down'][0]}.weight")[1]
    layers = 1 + max(int(key.split(".")[1]) for key in weights.all if key.startswith("layers."))
    conditioning: dict[str, Any]
    if any("cap_proj" in key for key in weights.all):
        slots, inputs = weights.size("cls_embedding.uncond_embedding")
        conditioning = {"caption": (slots, inputs)}
    else:
        slots, rows = 1, weights.size("cls_embedding.embedding_table.weight")[0]
        if rows == _number(settings, "num_classes"):
            raise ValueError("it was trained without a null class, which guidance needs")
        conditioning = {"labels": rows - 1}

    table = weights.table
    if table is not None and table.ndim == 3:
        implied = {"block_size": len(table) - slots, "n_head": width // (2 * table.shape[1])}
        settings = {**settings, **implied}
    recorded = _number(settings, "heads", "n_head", "num_attention_heads")
    heads = _settle("heads", heads, recorded, names[0]) or _guess_heads(layers, width, names[0])
    if width % (4 * heads):
        raise ValueError(f"its width of {width} does not make {heads} heads of a multiple of 4")
    grid = _settle("grid", grid, _recorded_grid(settings), names[0])
    if not grid:
        second = slots > 1 and re.search("stage.?2|t2i.?2", " ".join(names).lower())  # 512 pixels
        grid = guess_grid(names, _PIXELS, default=32 if second else 16)
    shape = Shape(layers, heads, heads, width // heads, width, inner)
    eps = float(settings.get("rms_norm_eps") or settings.get("norm_eps") or 1e-5)
    rope_base = float(settings.get("rope_base") or 10000)
    with torch.device("meta"):
        return LlamaGen(shape, vocabulary, grid, eps=eps, rope_base=rope_base, **conditioning)


def load(
    path: Path,
    names: Sequence[str],
    grid: int | None,
    heads: int | None,
    text_encoder: str | None,
    device: torch.device,
    dtype: torch.dtype,
) -> LlamaGen:
    saved, settings = checkpoints.read_checkpoint(path)
    try:
        weights = _Weights(saved)
        config = _config(path, weights.size("tok_embeddings.weight")[1])
        own = _recorded_grid(settings)  # a file knows itself better than its neighbor does
        model = _build(
            weights, config | settings | ({"grid": own} if own else {}), names, grid, heads
        )
        checkpoints.assign(model, weights.stacked(model), device, dtype)
    except KeyError as error:
        raise ValueError(f"{path} is not a LlamaGen model: it has no {error.args[0]}") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    if not model.labels:
        model.captions = Captions(text_encoder, *model.caption, device)
    return model
