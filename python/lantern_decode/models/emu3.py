"""Emu3."""

from typing import Any

import torch
from torch import Tensor

from .grids import Grid
from .shared_vocabulary import SharedVocabulary


class Emu3(SharedVocabulary):
    architecture = "Emu3ForConditionalGeneration"
    special_tokens = ("bos_token", "boi_token", "image_wrapper_token", "eof_token", "eoi_token")
    cfg_scale = 3.0
    top_k = 2048
    vqmodel: Any

    @classmethod
    def wrap(cls, model: Any, tokenizer: Any, grid: Grid | None) -> "Emu3":
        row_end = [model.model.vocabulary_mapping.eol_token_id]
        end = [tokenizer.eof_token, tokenizer.eoi_token, tokenizer.eos_token]
        end = tokenizer.convert_tokens_to_ids(end)
        wrapped = cls(model, model.model.text_model, tokenizer, grid or 90, row_end, end)
        wrapped.vqmodel = model.model.vqmodel
        return wrapped

    def prompt_ids(self, prompt: str) -> tuple[list[int], list[int]]:
        t = self.tokenizer
        rows, columns = self.grid_size
        opening = f"{t.boi_token}{rows}*{columns}{t.image_wrapper_token}"
        return self.text_ids(t.bos_token + prompt + opening), self.text_ids(t.bos_token + opening)

    def codebook(self) -> Tensor:
        return self.vqmodel.quantize.embedding.weight

    def decode(self, tokens: Tensor) -> Tensor:
        return self.vqmodel.decode(self.to_grid(tokens))

    def encode(self, pixels: Tensor) -> Tensor:
        sizes = torch.tensor([pixels.shape[2:]] * len(pixels))
        found = self.vqmodel.encode(pixels.to(self.device), sizes, return_dict=True)
        return self.from_grid(torch.stack(found.image_tokens))

    def stride(self) -> int:
        return self.vqmodel.spatial_scale_factor
