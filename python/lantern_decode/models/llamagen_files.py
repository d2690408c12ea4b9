"""LlamaGen's own checkpoints, and LANTERN's conversions of them to transformers' names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import BadValue
from ..io import checkpoints
from .base import Shape
from .layers import LLAMAGEN_KEYS, TRANSFORMERS_KEYS, place, split_blocks
from .llamagen import LlamaGen
from .llamagen_settings import Evidence, Published, number, settle
from .weights import weightless

_CONVERTED = {"tok_embeddings.weight": "embed_tokens.weight", "output.weight": "lm_head.weight"}


class _Weights:
    """A file's weights, under its own layout's names, less any prefix that they share."""

    def __init__(self, saved: Mapping[str, Tensor]) -> None:
        if any("q_normalization" in key for key in saved):
            raise BadValue(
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

    def matched(self, model: LlamaGen) -> dict[str, Tensor]:
        """Those that `model` needs. A wrong weight is reported under the file's name for it."""
        wanted = split_blocks(model.state_dict(), self.layout, model.shape)
        checkpoints.check_shapes(self.all, {self.key(k): v for k, v in wanted.items()}, self.spell)
        return {key: self.all[self.key(key)] for key in wanted}


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise BadValue(f"{path} is not a LlamaGen model: it has no {error.args[0]}") from None
    except BadValue as error:
        raise BadValue(f"cannot load {path}: {error}") from None


class Checkpoint:
    """A file that has been checked against its `model`, which has no weights until `load`."""

    def __init__(self, path: Path, grid: int | None, heads: int | None) -> None:
        saved, record = checkpoints.read_checkpoint(path)
        with _naming(path):
            weights = _Weights(saved)
            self.model = _build(path, weights, record, grid, heads)
            self.weights = weights.matched(self.model)
        self.layout = weights.layout

    def load(self, device: torch.device, dtype: torch.dtype) -> LlamaGen:
        place(self.model, self.weights, device, dtype, self.layout)
        return self.model


def _build(
    path: Path, weights: _Weights, record: Mapping[str, Any], grid: int | None, heads: int | None
) -> LlamaGen:
    vocabulary, width = weights.size("tok_embeddings.weight")
    inner = weights.size(f"layers.0.{weights.layout['down'][0]}.weight")[1]
    layers = len({key.split(".")[1] for key in weights.all if key.startswith("layers.")})
    captions = any("cap_proj" in key for key in weights.all)
    conditioning: dict[str, Any]
    if captions:
        slots, inputs = weights.size("cls_embedding.uncond_embedding")
        conditioning = {"caption": (slots, inputs)}
    else:
        slots = 1
        rows = weights.size("cls_embedding.embedding_table.weight")[0]
        if rows == number(record, "num_classes"):
            raise BadValue("it was trained without a null class, which guidance needs")
        conditioning = {"labels": rows - 1}
    table = weights.table
    if table is not None and table.ndim == 3 and table.numel():
        implied = {"block_size": len(table) - slots, "n_head": width // (2 * table.shape[1])}
        record = {**record, **implied}
    grid, heads, eps, base = settle(path, Evidence(layers, width, captions, record), grid, heads)
    shape = Shape(layers, heads, heads, width // heads, width, inner)
    with weightless():
        return LlamaGen(shape, vocabulary, grid, eps=eps, rope_base=base, **conditioning)


def published(entry: Published, grid: int | None, heads: int | None) -> LlamaGen:
    """One of the authors' models with no weights, for checks that should precede its download."""
    if heads not in (None, entry.shape.heads):
        raise BadValue(f"it has {entry.shape.heads} heads, so --heads {heads} would draw noise")
    with weightless():
        return LlamaGen(
            entry.shape, 16384, grid or entry.grid, labels=0 if entry.captions else 1000
        )
