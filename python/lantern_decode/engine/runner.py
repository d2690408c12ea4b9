"""The device's side of decoding: a batch's memory, the graphs that step it, and the prefill."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import lantern_kernels as lk

from ..method import Method
from ..models.base import ImageModel, Prefix
from .batch import Batch
from .drafter import Drafter
from .guidance import Guidance
from .request import SAMPLING, Job, kept_tokens
from .result import Result, failure, finished
from .step import Rule, first_token, step

_CAUSES = {
    lk.Status.BAD_PARAMETER: "a setting is out of range",
    lk.Status.BAD_TREE: "the drafter proposed an invalid tree",
    lk.Status.BAD_TOKEN: "the drafter proposed a token outside the vocabulary",
    lk.Status.BAD_LOGITS: "the weights may overflow their dtype",
}


class Prefilled(NamedTuple):
    """A job with its first token, in a batch whose cache is only as long as that needs."""

    job: Job
    batch: Batch
    row: int  # its index there
    prompt_slots: int


class Runner:
    """Its memory is made for `method`, and serves that draft at every smaller size too.

    The images in progress are always the batch's first.
    """

    batch: Batch  # made by the first `reserve`

    def __init__(
        self,
        model: ImageModel,
        method: Method,
        build: Callable[[Method], Drafter],
        rule: Rule,
        log_probs: bool,
    ) -> None:
        self.model = model
        self.method = method
        self.drafter = functools.cache(build)
        self.rule = rule
        self.log_probs = log_probs
        self.capacity = (0, 0, 0)  # images, rows for each, and slots for a prompt
        self.graphs: dict[tuple[int, Method], Callable[[], None]] = {}

    def prefill(self, jobs: Sequence[Job], prefix: Prefix) -> list[Prefilled]:
        """One pass over the prompts' `prefix` and the jobs' kept tokens, which are equally many."""
        model = self.model
        requests = [job.request for job in jobs]
        guided = [request.cfg_scale != 1 for request in requests]
        guidance = Guidance(2 if any(guided) else 1)
        prefix = guidance.prefix(prefix, guided)
        kept = torch.tensor([kept_tokens(request) for request in requests], dtype=torch.int64)
        prompt_slots = prefix.embeds.shape[1]
        count = kept.shape[1]

        batch = Batch.idle(model, guidance, len(jobs), prompt_slots + count, 0, self.log_probs)
        for name in SAMPLING:
            values = getattr(batch, name)
            values.copy_(torch.tensor([getattr(r, name) for r in requests], dtype=values.dtype))
        signed = [((request.seed or 0) + 2**63) % 2**64 - 2**63 for request in requests]
        batch.seeds.copy_(torch.tensor(signed))
        batch.tokens[:, :count] = kept
        batch.count.fill_(count)
        batch.start.copy_(guidance.by_request(prefix.start))
        batch.shift.copy_(guidance.by_request(prefix.shift))
        batch.root.fill_(batch.slots - 1)

        embeds = model.embed(guidance.each_row(batch.tokens[:, :count]))
        states = model(torch.cat([prefix.embeds, embeds], 1), batch.context._replace(root=None))
        drafter = self.drafter(self.method)
        first_token(batch, drafter, self.rule, states)
        batch.memory.update(drafter.allocate(batch))
        drafter.begin(batch, prefix, states)
        return [Prefilled(job, batch, row, prompt_slots) for row, job in enumerate(jobs)]

    def reserve(self, images: int, rows: int, prompt_slots: int, running: int = 0) -> None:
        """Grows the batch if it is too small, and keeps its `running` images."""
        if not self.model.labels:
            prompt_slots = -(-prompt_slots // 128) * 128  # so that most later prompts fit
        images, rows, prompt_slots = map(max, self.capacity, (images, rows, prompt_slots))
        if (images, rows, prompt_slots) == self.capacity:
            return
        # The device may not hold two caches, so the old one waits on the host.
        held = self.batch.first(running, "cpu") if running else None
        self.graphs.clear()
        self.capacity = (0, 0, 0)
        vars(self).pop("batch", None)

        drafter = self.drafter(self.method)
        slots = prompt_slots + self.model.length
        batch = Batch.idle(self.model, Guidance(rows), images, slots, drafter.nodes, self.log_probs)
        batch.memory.update(drafter.allocate(batch))
        for index in range(running):
            assert held is not None
            batch.take(index, held, index)
        self.batch = batch
        self.capacity = (images, rows, prompt_slots)

    def graph_size(self, images: int) -> int:
        """A power of two, so that graphs are few. A CPU has no graphs, and runs no idle image."""
        if self.batch.count.is_cpu:
            return images
        return min(1 << (images - 1).bit_length(), self.batch.size)

    def step(self, images: int, method: Method, steps: int = 1) -> None:
        size = self.graph_size(images)
        if (size, method) not in self.graphs:
            drafter = self.drafter(method)
            run: Callable[[], None]
            run = functools.partial(step, self.batch.first(size), drafter, self.rule)
            if drafter.capturable and isinstance(self.rule, lk.Rule):
                earlier = next(iter(self.graphs.values()), None)
                run = lk.capture(run, self.batch.count.device, share=earlier)
            self.graphs[size, method] = run
        graph = self.graphs[size, method]
        for _ in range(steps):
            graph()

    def counts(self, images: int) -> list[int]:
        """The tokens that each has so far. This waits for the device."""
        return self.batch.count[:images].tolist()

    def result(self, job: Job, index: int) -> Result:
        batch = self.batch
        if status := lk.Status(int(batch.status[index])):
            cause = _CAUSES[status]
            return failure(job, f"seed {job.request.seed} ended in {status.name}; {cause}")
        kept = len(kept_tokens(job.request))
        tokens = batch.tokens[index].tolist()
        path = batch.path[index, kept:].tolist()
        log_probs = None if batch.log_probs is None else batch.log_probs[index, kept:-1].tolist()
        return finished(job, self.model, tokens, path, int(batch.relaxed[index]), log_probs)
