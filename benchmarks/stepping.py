"""Models of the published shapes, and a decoder's step on its own."""

from collections.abc import Callable

import torch
from torch import Tensor

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode.engine.batch import Batch
from lantern_decode.engine.loop import Loop
from lantern_decode.engine.request import Job, complete
from lantern_decode.engine.step import step
from lantern_decode.models import products
from lantern_decode.models.base import Prompt, Shape
from lantern_decode.models.eagle import Eagle
from lantern_decode.models.llamagen import LlamaGen

SHAPES = {"B": Shape(12, 12, 12, 64, 768, 2048), "XL": Shape(36, 20, 20, 64, 1280, 3584)}
CODES = 16384

# Each way of drafting: its draft, whether it has a drafter, and its nodes ("auto" is the usual).
DRAFTS = {
    "plain": ("none", False, "auto"),
    "jacobi": ("jacobi", False, "auto"),
    "static": ("static", True, "auto"),
    "dynamic": ("dynamic", True, "auto"),
    "recall": ("recall", False, 32),
    "recall with a drafter": ("recall", True, 32),
    "corrected": ("corrected", True, 32),
}
assert {draft for draft, _, _ in DRAFTS.values()} == set(ld.method.DRAFTS)


def llamagen(size: str, device: torch.device, dtype: torch.dtype) -> tuple[LlamaGen, Eagle, Tensor]:
    """A text-conditional model and its drafter, with random weights, and a caption."""
    torch.manual_seed(0)
    with device:
        model = LlamaGen(SHAPES[size], CODES, 16)
        network = Eagle(SHAPES[size], CODES)
        for module in (model, network):  # as `load_model` leaves them
            module.eval().requires_grad_(False).to(products.activation_dtype(dtype))
            products.pack(module, dtype)
        return model, network, torch.randn(120, 2048)


def decoder_for(name: str, model: LlamaGen, network: Eagle) -> ld.Decoder:
    """The dynamic tree runs under `Lantern`, as published, and the others under the exact rule."""
    draft, has_network, size = DRAFTS[name]
    rule: lk.Rule = lk.Exact()
    if draft == "dynamic":
        with model.device:
            table = (torch.arange(CODES)[:, None] + torch.arange(1, 1001)) % CODES
        rule = lk.Lantern(table.int(), 0.4)
    return ld.Decoder(model, network if has_network else None, draft=draft, nodes=size, rule=rule)


@torch.no_grad()
def one_image(decoder: ld.Decoder, prompt: Prompt) -> tuple[Batch, Callable[[], None]]:
    """A batch of one guided image whose prompt has been read, and its step, outside any graph."""
    runner = decoder._new_runner(decoder.method.resolved(decoder._model, 1))
    loop = Loop(runner, 1, None)
    loop.add([Job(0, complete(ld.Request(prompt, seed=0), decoder._sampling))])
    loop.scheduler.admit()
    drafter = runner.drafter(runner.method)
    return runner.batch, lambda: step(runner.batch, drafter, runner.rule)


@torch.no_grad()
def middle_step(decoder: ld.Decoder, prompt: Prompt) -> tuple[Batch, Callable[[], None]]:
    """The batch, and a step that always starts from the middle of the image."""
    batch, step = one_image(decoder, prompt)
    batch.cache.normal_()  # untouched memory would all be one page, and quick to read
    middle = batch.model.length // 2
    root = batch.root + middle - batch.count

    def again() -> None:
        batch.count.fill_(middle)
        batch.root.copy_(root)
        step()

    return batch, again


def nodes(decoder: ld.Decoder) -> int:
    method = decoder.method.resolved(decoder._model, 1)
    return decoder._new_runner(method).drafter(method).nodes
