"""No drafts: the same graph and kernels, a token a step."""

from torch import Tensor

import lantern_kernels as lk

from ..engine.batch import Batch
from ..engine.drafter import Draft, Drafter
from ..models.base import ImageModel


class Plain(Drafter):
    nodes = 1
    capturable = True
    always_a_chain = True

    def __init__(self, model: ImageModel, *, shares_noise: bool) -> None:
        self.tree = lk.Tree.chain(1, device=model.device)
        self.shares_noise = shares_noise

    def propose(self, batch: Batch, uniforms: Tensor) -> Draft:
        return Draft(batch.last, self.tree)
