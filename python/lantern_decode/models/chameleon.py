"""Anole and Lumina-mGPT, two fine-tunings of Chameleon."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from ..io import checkpoints
from .assumptions import guess_grid
from .shared_vocabulary import SharedVocabulary


def _token(model: Any, published: int, name: str = "") -> int:
    token = model.config.vocabulary_map.get(name or f"<reserved{published - 4:05}>", published)
    if token >= model.config.vocab_size:
        raise ValueError(f"its vocabulary lacks token {published}")
    return token


class _Chameleon(SharedVocabulary):
    architecture = "ChameleonForConditionalGeneration"
    cfg_scale, top_k = 3.0, 2000
    drafters_read_text = True  # as LANTERN's do

    def __init__(self, model: Any, tokenizer: Any, grid: int, row_end: list[int]) -> None:
        end = [_token(model, 8196, "<eoss>")] if row_end else []
        super().__init__(model, model.model, tokenizer, grid, row_end, end)
        self.separator, self.opening = _token(model, 8710), [_token(model, 8197, "<racm3:break>")]
        self.first = tokenizer.bos_token_id or 0
        # Never run, but the first release's run folders count it in a model's fingerprint.
        self.vqmodel = model.model.vqmodel

    @classmethod
    def uses(cls, key: str) -> bool:
        return "vqmodel" not in key  # Lumina's checkpoints may lack it, and Meta's file has it

    @classmethod
    def mend(cls, model: Any, folder: Path, keys: set[str]) -> set[str]:
        """Lumina stores one row of a head norm for each shard, and transformers one a head."""
        norms = {key for key in keys if re.search(r"\.[qk]_norm\.", key)}
        weights = checkpoints.read_weights(folder) if norms else {}
        for key in norms:
            target = model.get_parameter(key).data
            target.copy_(weights[key].repeat_interleave(len(target) // len(weights[key]), 0))
        return {key for key in keys - norms if cls.uses(key)}

    @property
    def drafter_vocabulary(self) -> int:
        return self.embed_tokens.num_embeddings

    def drafter_ids(self, tokens: Tensor) -> Tensor:
        return self.ids[tokens]

    def drafter_embedding(self) -> Tensor:
        return self.embed_tokens.weight


class Anole(_Chameleon):
    @classmethod
    def wrap(cls, model: Any, tokenizer: Any, names: Sequence[str], grid: int | None) -> Self:
        return cls(model, tokenizer, grid or 32, [])

    def prompt_ids(self, prompt: str) -> tuple[list[int], list[int]]:
        text = [*self.text_ids(prompt), self.separator]
        return [self.first, *text, *self.opening], [self.first, *self.opening]


class Lumina(_Chameleon):
    @classmethod
    def wrap(cls, model: Any, tokenizer: Any, names: Sequence[str], grid: int | None) -> Self:
        grid = grid or guess_grid(names, (512, 768, 1024), default=48)
        if grid % 2:
            raise ValueError(f"Lumina-mGPT's grid must be even, not {grid}")
        wrapped = cls(model, tokenizer, grid, [_token(model, 8803)])
        wrapped.opening += [_token(model, 8804 + grid // 2)] * 2  # the height and the width
        return wrapped

    def prompt_ids(self, prompt: str) -> tuple[list[int], list[int]]:
        size = f"{16 * self.grid}x{16 * self.grid}"
        text = f"Generate an image of {size} according to the following prompt:\n{prompt}"
        return [self.first, *self.text_ids(text), self.separator, *self.opening], self.opening
