"""Anole and Lumina-mGPT, two fine-tunings of Chameleon."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import BadValue
from ..io import checkpoints
from .assumptions import hints, likely_grid, own_name, unknown
from .grids import Grid, grid_size, square
from .shared_vocabulary import SharedVocabulary

_SHAPES = {"7": (32, 4096), "34": (48, 8192)}  # layers and width, by billions of parameters
_PUBLISHED = re.compile(
    r"anole-(?P<anole>7)b(-v0\.1)?(-hf)?|lumina-mgpt-(?P<lumina>7|34)b-(?P<pixels>512|768|1024)(-omni)?"
)


def _published(name: str, config: Mapping[str, Any]) -> re.Match[str] | None:
    match = _PUBLISHED.fullmatch(name.lower())
    shape = config.get("num_hidden_layers", 32), config.get("hidden_size", 4096)
    return match if match and shape == _SHAPES[match["anole"] or match["lumina"]] else None


def settle(
    folder: Path, config: Mapping[str, Any], family: str | None, grid: Grid | None
) -> tuple[str, Grid | None]:
    """A Chameleon's family and grid, which its weights do not show."""
    own = _published(own_name(folder), config)
    tuned_from = _published(Path(str(config.get("_name_or_path"))).name, config)
    known = None
    if "mask_image_logits" in config:  # Lumina-mGPT's trainer adds this
        known = "lumina"
    elif match := own or tuned_from:
        known = "lumina" if match["lumina"] else "anole"
    if own and family and family != known:
        raise BadValue(f"{folder} is the published {known}, so --family {family} would draw noise")
    family = family or known
    if own and own["pixels"]:
        grid = grid or int(own["pixels"]) // 16

    names = hints(folder, config)
    words = re.findall("(?<![a-z])(anole|lumina)", " ".join(names).lower())
    likely_family = family or (words[0] if words else "anole")
    likely: dict[str, object] = {}
    if family is None:
        likely["family"] = likely_family
    if grid is None and likely_family == "lumina":
        likely["grid"] = likely_grid(names, (512, 768, 1024)) or 48
    if likely:
        raise unknown(str(folder), likely)
    return likely_family, grid


def _token(model: Any, published: int, name: str = "") -> int:
    token = model.config.vocabulary_map.get(name or f"<reserved{published - 4:05}>", published)
    if token >= model.config.vocab_size:
        raise BadValue(f"its vocabulary lacks token {published}")
    return token


class Chameleon(SharedVocabulary):
    architecture = "ChameleonForConditionalGeneration"
    cfg_scale = 3.0
    top_k = 2000

    def __init__(self, model: Any, tokenizer: Any, grid: Grid, row_end: list[int]) -> None:
        end = [_token(model, 8196, "<eoss>")] if row_end else []
        super().__init__(model, model.model, tokenizer, grid, row_end, end)
        self.first = tokenizer.bos_token_id or 0
        self.separator = _token(model, 8710)
        self.opening = [_token(model, 8197, "<racm3:break>")]

    @classmethod
    def uses(cls, key: str) -> bool:
        return "vqmodel" not in key  # it has no decoder, so pixels come from Meta's file

    @classmethod
    def repair(cls, model: Any, folder: Path, keys: set[str]) -> set[str]:
        """Lumina stores one row of a head norm for each shard, and transformers one a head."""
        norms = {key for key in keys if re.search(r"\.[qk]_norm\.", key)}
        weights = checkpoints.read_weights(folder) if norms else {}
        for key in norms:
            target = model.get_parameter(key).data
            target.copy_(weights[key].repeat_interleave(len(target) // len(weights[key]), 0))
        return {key for key in keys - norms if cls.uses(key)}


class Anole(Chameleon):
    @classmethod
    def wrap(cls, model: Any, tokenizer: Any, grid: Grid | None) -> "Anole":
        return cls(model, tokenizer, square(grid or 32, "Anole"), [])

    def prompt_ids(self, prompt: str) -> tuple[list[int], list[int]]:
        text = [*self.text_ids(prompt), self.separator]
        return [self.first, *text, *self.opening], [self.first, *self.opening]


class Lumina(Chameleon):
    @classmethod
    def wrap(cls, model: Any, tokenizer: Any, grid: Grid | None) -> "Lumina":
        assert grid is not None  # see `settle`
        rows, columns = grid_size(grid)
        if rows % 2 or columns % 2:
            raise BadValue(f"Lumina-mGPT's grid must be even, not {rows}x{columns}")
        wrapped = cls(model, tokenizer, grid, [_token(model, 8803)])
        wrapped.opening += [_token(model, 8804 + rows // 2), _token(model, 8804 + columns // 2)]
        # An image of 1,024 pixels alone passes the 4,096 positions of Chameleon's config.
        if wrapped.positions >= 2048:
            wrapped.positions = max(wrapped.positions, 8192)  # as far as its authors generate
        return wrapped

    def prompt_ids(self, prompt: str) -> tuple[list[int], list[int]]:
        rows, columns = self.grid_size
        size = f"{16 * columns}x{16 * rows}"  # the width first, unlike in the header
        text = f"Generate an image of {size} according to the following prompt:\n{prompt}"
        return [self.first, *self.text_ids(text), self.separator, *self.opening], self.opening
