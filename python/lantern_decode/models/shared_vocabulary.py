"""Models whose image tokens are part of the text vocabulary, among tokens that are forced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .backbone import Backbone
from .grids import Grid
from .products import Head, take


class SharedVocabulary(Backbone):
    """A grid of codes. `row_end` follows each row and `end` the last, in the model's own ids."""

    ids: Tensor  # [vocabulary]: the model's own id for each of our tokens
    banned: Tensor  # [kinds,vocabulary]: the mask of a free position, then each forced token's
    kinds: Tensor  # [length]: each position's row of `banned`

    def __init__(
        self,
        model: Any,
        backbone: Any,
        tokenizer: Any,
        grid: Grid,
        row_end: Sequence[int] = (),
        end: Sequence[int] = (),
    ) -> None:
        image_ids = model.model.vocabulary_mapping.img2bpe
        super().__init__(backbone, tokenizer, codes=len(image_ids), grid=grid)
        rows, columns = self.grid_size
        ids = [*(image_ids[code] for code in range(self.codes)), *row_end, *end]
        extra = list(range(self.codes, len(ids)))
        forced = ([-1] * columns + extra[: len(row_end)]) * rows + extra[len(row_end) :]
        self.vocabulary = len(ids)
        self.length = len(forced)
        self.row_end = len(row_end)
        self.register_buffer("ids", torch.tensor(ids))
        self.output = take(model.lm_head.weight[ids], kind=Head)
        if extra:
            self.forced = torch.tensor(forced)
            kind = (torch.arange(len(ids)) - self.codes + 1).clamp(min=0)  # of each token
            banned = kind != torch.arange(1 + len(extra))[:, None]
            self.register_buffer("banned", banned, persistent=False)
            self.register_buffer("kinds", kind[self.forced.clamp(min=0)], persistent=False)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embed_tokens(self.ids[tokens])

    def head(self, states: Tensor, index: Tensor | None) -> Tensor:
        logits = self.output(states)
        if self.forced is None:
            return logits
        assert index is not None
        banned = self.banned[self.kinds[index.clamp(0, self.length - 1)]]
        # A mask, which no rule can pool its way around. Unlike -inf, it keeps a loss finite.
        return logits.masked_fill(banned, torch.finfo(logits.dtype).min)
