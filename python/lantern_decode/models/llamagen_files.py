"""LlamaGen's own checkpoints, and LANTERN's conversions of them to transformers' names."""

import math
import re
from pathlib import Path

import torch
from torch import Tensor

from ..io import checkpoints
from .base import Shape
from .captions import Captions
from .layers import LLAMAGEN_KEYS, TRANSFORMERS_KEYS, stack_blocks
from .llamagen import LlamaGen

_CONVERTED = {"embed_tokens.weight": "tok_embeddings.weight", "lm_head.weight": "output.weight"}


def _rename(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {
        key.removeprefix("model."): value
        for key, value in weights.items()
        if not key.endswith(("freqs_cis", "inv_freq"))
    }
    layout = TRANSFORMERS_KEYS if "embed_tokens.weight" in weights else LLAMAGEN_KEYS
    return stack_blocks({_CONVERTED.get(key, key): value for key, value in weights.items()}, layout)


def _build(weights: dict[str, Tensor], grid: int, heads: int | None) -> LlamaGen:
    vocabulary, width = weights["tok_embeddings.weight"].shape
    if heads is None:
        if width % 64:
            raise ValueError(
                f"it does not store how many heads share its width of {width}; give --heads"
            )
        heads = 32 if width == 3200 else width // 64
    if width % (4 * heads):
        raise ValueError(f"its width of {width} does not make {heads} heads of a multiple of 4")
    layers = len({key.split(".")[1] for key in weights if key.startswith("layers.")})
    inner = weights["layers.0.down.weight"].shape[-1]
    shape = Shape(layers, heads, heads, width // heads, width, inner)
    with torch.device("meta"):
        if "cls_embedding.uncond_embedding" in weights:
            slots, inputs = weights["cls_embedding.uncond_embedding"].shape
            return LlamaGen(shape, vocabulary, grid, caption=(slots, inputs))
        labels = len(weights["cls_embedding.embedding_table.weight"]) - 1
        return LlamaGen(shape, vocabulary, grid, labels=labels)


def load(
    path: Path,
    grid: int | None,
    heads: int | None,
    text_encoder: str | None,
    device: torch.device,
    dtype: torch.dtype,
) -> LlamaGen:
    weights = checkpoints.read_weights(path)
    config, metadata = checkpoints.read_config(path), checkpoints.read_metadata(path)
    pixels = re.search(r"_(256|384|512)\b", path.stem)  # as in c2i_XL_384.pt
    grid = grid or int(metadata.get("grid", 0)) or math.isqrt(config.get("block_size", 0))
    heads = heads or int(metadata.get("heads", 0)) or config.get("num_attention_heads")
    try:
        weights = _rename(weights)
        model = _build(weights, grid or (int(pixels[1]) // 16 if pixels else 16), heads)
        checkpoints.assign(model, weights, device, dtype)
    except KeyError as error:
        raise ValueError(f"{path} is not a LlamaGen model: it has no {error.args[0]}") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    if not model.labels:
        model.captions = Captions(text_encoder, *model.caption, device)
    return model
