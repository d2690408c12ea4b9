"""The decoding loop, for every model and every way of drafting."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image

import lantern_kernels as lk

from . import drafters
from .batch import Batch, Sampling
from .cache import Cache
from .io.images import to_image
from .models.base import ImageModel, Prefix, Prompt
from .models.eagle import Eagle


class Loop:
    """Tensors for one batch size, and the graph of a step over them."""

    def __init__(self, batch: Batch, drafter: drafters.Drafter, rule: lk.Rule) -> None:
        model = batch.model
        self.batch, self.drafter, self.rule = batch, drafter, rule
        slots = batch.prefix_slots + model.length + drafter.nodes
        self.cache = Cache(model.shape, batch.rows, slots, model)
        # Weakly, so that the cache and the graph go with the loop and do not wait for a collection.
        self.replay = lk.capture(functools.partial(Loop.step, weakref.proxy(self)), model.device)

    def prefill(self, prefix: Prefix, seeds: list[int]) -> None:
        batch, model, slots = self.batch, self.batch.model, prefix.embeds.shape[1]
        batch.reset(prefix, seeds)
        positions = prefix.origin[:, None] + torch.arange(-slots, 0, device=model.device)
        states = model(prefix.embeds, positions, self.cache.prefill(prefix.start))
        logits = model.head(states[:, -1:], batch.last_index() + 1)
        root = batch.tokens[:, :1]
        batch.commit(lk.verify(tokens=root, uniforms=batch.uniforms(1), **batch.guidance(logits)))
        self.drafter.begin(prefix, states)

    def step(self) -> None:
        """Draft, run the tree, verify, and keep the accepted path. Nothing is read on the host."""
        batch, model, nodes = self.batch, self.batch.model, self.drafter.nodes
        uniforms = batch.uniforms(nodes + self.drafter.noise)
        draft = self.drafter.propose(uniforms[:, nodes:])

        index = batch.last_index() + draft.row_tree.depth  # [R,N]: each node's number in the image
        root = batch.image_slot + index[:, 0]
        attend = self.cache.extend(draft.row_tree, root, batch.start, nodes)
        x = model.embed(batch.each_row(draft.tokens).clamp(min=0))
        states = model(x, batch.origin[:, None] + index, attend)
        logits = model.head(states, index + 1)

        verdict = lk.verify(
            tokens=torch.where(index[: batch.size] < model.length, draft.tokens, -1),
            parents=draft.tree,
            rule=self.rule,
            draft_probs=draft.probs,
            uniforms=uniforms[:, :nodes],
            **batch.guidance(logits),
        )
        if nodes > 1:
            lk.compact_cache(self.cache.data, batch.each_row(verdict.nodes), root)
        self.drafter.observe(verdict, states, logits, uniforms[:, nodes:])
        batch.commit(verdict)

    def run(self, prefix: Prefix, seeds: list[int], progress: Callable[[int], object]) -> None:
        self.prefill(prefix, seeds)
        length, reported = self.batch.model.length, 0
        while True:
            counts = self.batch.count.tolist()
            progress(sum(counts) - reported)
            reported, missing = sum(counts), length - min(counts)
            if not missing:
                return
            for _ in range(min(32, -(-missing // self.drafter.longest))):  # none can be wasted
                self.replay()


@dataclass(frozen=True)
class Result:
    """One image. Only `Decoder.generate` makes these."""

    prompt: Prompt
    seed: int
    tokens: list[int] = field(repr=False)  # codes, then one id for each forced token
    steps: int  # forward passes of the target, the prompt's included
    relaxed: int  # tokens that needed pooled mass
    _model: ImageModel = field(repr=False, compare=False)

    @functools.cached_property
    def image(self) -> Image.Image:
        with torch.no_grad():
            tokens = torch.tensor([self.tokens], device=self._model.device)
            return to_image(self._model.decode(tokens)[0])


class Decoder:
    """Generates images from `model`. The defaults are lossless.

    Args:
        drafter: from `load_drafter`, for the dynamic and static trees.
        draft: "none", "dynamic", "static" or "jacobi". The default is Jacobi without a drafter.
            With one it is the static tree, or the dynamic one under `Lantern`, which distorts
            sampled drafts far more than its delta suggests.
        rule: from `lantern_kernels`, with a table from `proximity_table(model.codebook(), k)`.
        cfg_scale, top_k: by default, what the model's authors use.
        tree: the static tree, as Medusa's and EAGLE's lists of child ranks.
        window: Jacobi's drafts a step.
    """

    def __init__(
        self,
        model: ImageModel,
        drafter: Eagle | None = None,
        *,
        draft: str | None = None,
        rule: lk.Rule | None = None,
        cfg_scale: float | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        tree: Sequence[Sequence[int]] | None = None,
        window: int = 32,
    ) -> None:
        self._model, self._rule = model, rule or lk.Exact()
        self.draft = draft or drafters.default(drafter, self._rule)
        self._drafter = drafters.choose(self.draft, drafter, tree, window)
        self._sampling = Sampling.for_model(model, cfg_scale, temperature, top_k, top_p)
        self._loop: Loop | None = None
        row = torch.zeros(1, 1, 1, device=model.device)  # a trial, so that bad settings fail here
        lk.verify(
            row, row[0].long(), rule=self._rule, uncond_logits=row, uniforms=row[0],
            backend="reference", **self._sampling._asdict(),
        )  # fmt: skip

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        seed: int | Sequence[int] = 0,
        batch_size: int = 8,
        progress: Callable[[int], object] | None = None,
    ) -> list[Result]:
        """An image for each class label or caption.

        Image i has seed `seed` + i, or `seed[i]`, and its random numbers depend on nothing else.
        `progress` is called with each count of new tokens.
        """
        if isinstance(prompts, (str, int)):
            raise TypeError(f"prompts must be a list, such as [{prompts!r}]")
        # Labels and seeds may come from torch or NumPy.
        prompts = [int(p) if getattr(p, "ndim", None) == 0 else p for p in prompts]
        given = np.asarray(seed, dtype=object).tolist()
        seeds = given if isinstance(given, list) else [int(given) + i for i in range(len(prompts))]
        if len(seeds) != len(prompts) or not all(-(2**63) <= s < 2**63 for s in seeds):
            raise ValueError("seed must be one 64-bit integer, or one for each prompt")
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        for prompt in prompts:
            self._model.check(prompt)
        results = []
        for first in range(0, len(prompts), batch_size):
            part = slice(first, first + batch_size)
            results += self._batch(prompts[part], seeds[part], progress or (lambda _: None))
        return results

    def _loop_for(self, size: int, prefix: Prefix) -> Loop:
        slots = -(-prefix.embeds.shape[1] // 64) * 64  # so that most batches fit the last graph
        if self._loop and (self._loop.batch.size != size or self._loop.batch.prefix_slots < slots):
            self._loop = None  # its cache must go before the next comes
        if self._loop is None:
            batch = Batch(self._model, self._sampling, size, slots)
            self._loop = Loop(batch, self._drafter(batch), self._rule)
        return self._loop

    def _batch(
        self, prompts: Sequence[Prompt], seeds: list[int], progress: Callable[[int], object]
    ) -> list[Result]:
        prefix = self._model.condition(prompts)
        loop = self._loop_for(len(prompts), prefix)
        batch = loop.batch
        loop.run(prefix.rows(slice(batch.rows)), seeds, progress)
        for seed, status in zip(seeds, batch.status.tolist(), strict=True):
            if status:
                name = lk.Status(status).name
                raise ValueError(
                    f"seed {seed} ended in {name}; the weights may overflow their dtype"
                )
        tokens, steps, relaxed = (x.tolist() for x in (batch.tokens, batch.steps, batch.relaxed))
        return [
            Result(prompt, seeds[i], tokens[i][:-1], steps[i], relaxed[i], self._model)
            for i, prompt in enumerate(prompts)
        ]
