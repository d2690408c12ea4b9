"""Models whose image tokens are part of the text vocabulary, among tokens that are forced."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backbone import Backbone
from .layers import fused


@fused
def _force(logits: Tensor, forced: Tensor, codes: int) -> Tensor:
    columns = torch.arange(logits.shape[-1], device=logits.device)
    allowed = torch.where(forced[..., None] < 0, columns < codes, columns == forced[..., None])
    # A mask, so no rule can pool its way around it. Unlike -inf, it keeps training's loss finite.
    return logits.masked_fill(~allowed, torch.finfo(logits.dtype).min)


class SharedVocabulary(Backbone):
    """A square grid of codes. `row_end` follows each row and `end` the last, in the model's ids."""

    ids: Tensor  # [vocabulary]: the model's own id for each compact one
    columns: Tensor  # [vocabulary,width]: those rows of its head
    forced: Tensor  # [length]: the compact id that each position must take, or -1

    def __init__(
        self,
        model: Any,
        backbone: Any,
        tokenizer: Any,
        grid: int,
        row_end: Sequence[int] = (),
        end: Sequence[int] = (),
    ) -> None:
        super().__init__(backbone, tokenizer)
        image_ids = model.model.vocabulary_mapping.img2bpe
        self.grid, self.codes = grid, len(image_ids)
        ids = [*(image_ids[code] for code in range(self.codes)), *row_end, *end]
        extra = list(range(self.codes, len(ids)))
        forced = ([-1] * grid + extra[: len(row_end)]) * grid + extra[len(row_end) :]
        self.vocabulary, self.length, self.row = len(ids), len(forced), grid + len(row_end)
        self.register_buffer("ids", torch.tensor(ids))
        self.register_buffer("columns", model.lm_head.weight[ids])
        self.register_buffer("forced", torch.tensor(forced))

    def embed(self, tokens: Tensor) -> Tensor:
        return self.backbone.embed_tokens(self.ids[tokens])

    def head(self, states: Tensor, index: Tensor) -> Tensor:
        logits = F.linear(states, self.columns)
        if self.vocabulary == self.codes:
            return logits
        return _force(logits, self.forced[index.clamp(max=self.length - 1)], self.codes)

    def to_grid(self, tokens: Tensor) -> Tensor:
        rows = tokens[:, : self.grid * self.row].unflatten(1, (self.grid, self.row))
        return rows[..., : self.grid]

    def from_grid(self, codes: Tensor) -> Tensor:
        tokens = self.forced.repeat(len(codes), 1)
        self.to_grid(tokens).copy_(codes.reshape(-1, self.grid, self.grid))
        return tokens
