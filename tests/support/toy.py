"""A tiny random transformer with every kind of cache handling that a user's loop may have."""

import torch

import lantern_kernels as lk


class Toy:
    """Two layers, one head. A batch is B prompts of P tokens, then B null prompts.

    Its logits are exact functions of the whole context, so any wrong mask or cache shows.
    """

    def __init__(self, vocabulary=24, device="cpu", width=16, slots=80):
        generator = torch.Generator().manual_seed(1)

        def normal(*shape):
            return torch.randn(*shape, generator=generator).to(device)

        self.table = normal(vocabulary, width)
        self.places = normal(slots, width) / 2
        self.mixers = normal(2, width, 3 * width) / width**0.5
        self.head = normal(width, vocabulary) / 4
        self.slots = slots

    def _run(self, tokens, positions, attend):
        x = self.table[tokens] + self.places[positions]
        for layer, mixer in enumerate(self.mixers):
            q, k, v = (x @ mixer)[:, None].chunk(3, -1)
            x = x + 2 * attend(layer, q, k, v)[:, 0].tanh()
        return x @ self.head

    @staticmethod
    def _masked(q, k, v, mask):
        return (q @ k.mT / q.shape[-1] ** 0.5 + mask).softmax(-1) @ v

    def causal_mask(self, first, end):
        slots = torch.arange(end, device=self.table.device)
        return torch.where(slots <= slots[first:, None], 0.0, -torch.inf)

    def uncached(self, tokens):
        """Logits [R,T,V] for whole sequences."""
        mask = self.causal_mask(0, tokens.shape[1])
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self._run(tokens, positions, lambda _, q, k, v: self._masked(q, k, v, mask))

    def prefill(self, prompts):
        shape = (len(prompts), 1, self.slots, self.table.shape[1])
        self.cache = [[self.table.new_zeros(shape) for _ in "kv"] for _ in self.mixers]
        return self.cached(prompts, 0)[:, -1]

    def cached(self, tokens, first, depth=None, mask=None, tree=None):
        """A causal pass from slot `first`, unless an additive `mask` or a `tree` is given."""
        end = first + tokens.shape[1]
        depth = torch.arange(tokens.shape[1], device=tokens.device) if depth is None else depth
        mask = self.causal_mask(first, end) if mask is None else mask

        def attend(layer, q, k, v):
            keys, values = self.cache[layer]
            keys[:, :, first:end] = k
            values[:, :, first:end] = v
            if tree is not None:
                return lk.tree_attention(q, keys, values, tree, first)
            seen = mask.shape[-1]
            return self._masked(q, keys[:, :, :seen], values[:, :, :seen], mask)

        return self._run(tokens, first + depth, attend)
