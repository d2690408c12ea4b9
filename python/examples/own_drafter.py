"""A drafter of your own. It samples one draft from what the model last said of the next position.

Run this file, or pass `--draft python/examples/own_drafter.py:SecondLook` to `lantern sweep`.
"""

from typing import Any

import torch
from torch import Tensor

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode import demo


class SecondLook(ld.Drafter):
    nodes = 2  # the root and one draft
    draws = 1  # uniforms a step

    def __init__(self, model: ld.ImageModel) -> None:
        self.vocabulary = model.vocabulary
        self.tree = lk.Tree.chain(2, device=model.device)

    def allocate(self, batch: Any) -> dict[str, Tensor]:
        return {"q": torch.ones(batch.size, 1, self.vocabulary, device=batch.tokens.device)}

    def propose(self, batch: Any, uniforms: Tensor) -> ld.Draft:
        q = batch.memory["q"]  # [B,1,V]
        draft = lk.sample(q[:, 0], uniforms)  # [B,1]
        return ld.Draft(torch.cat([batch.last, draft], 1), self.tree, q.expand(-1, 2, -1))

    def observe(self, batch: Any, scored: Any) -> None:
        # If the draft fails, the row after it has still scored the position to draft next.
        batch.memory["q"].copy_(batch.probabilities(scored.logits)[:, 1:])


if __name__ == "__main__":
    model = ld.load_model(demo.MODEL, vq=demo.VQ)
    decoder = ld.Decoder(model, draft=SecondLook(model), cfg_scale=demo.CFG_SCALE)
    for result in decoder.generate([1, 8]):
        print(f"class {result.prompt}: {model.length / result.steps:.2f} tokens a step")
