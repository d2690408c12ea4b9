"""Fréchet distance and CLIP score."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ..extras import need, pretrained
from ..io.checkpoints import first_line


def _batches(pictures: Iterable[Image.Image]) -> Iterator[list[Image.Image]]:
    stream = iter(pictures)
    while batch := list(itertools.islice(stream, 32)):
        yield batch


class Features:
    """Pooled features of any vision model in transformers, or of "inception" for FID."""

    def __init__(self, name: str, size: int | None, device: torch.device) -> None:
        self.device, self.size, self.processor = device, size, None
        self.metrics = need("torchmetrics.image.fid", "sweep")
        self.title = "FID" if name == "inception" else "FD"
        if name == "inception":
            need("torch_fidelity", "fid")
            try:
                self.network = self.metrics.FrechetInceptionDistance().inception.to(device)
            except OSError as error:
                raise ValueError(
                    f"cannot fetch Inception's weights: {first_line(error)}"
                ) from error
            return
        with pretrained(f"the feature network {name}") as transformers:
            # By its own module: in transformers 5.17 the top-level name insists on torchvision.
            auto = need("transformers.models.auto.image_processing_auto", "sweep")
            self.processor = auto.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            self.network = transformers.AutoModel.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False
            ).to(device)
            self([Image.new("RGB", (32, 32))])  # a network that cannot serve should fail now

    def _batch(self, pictures: list[Image.Image]) -> Tensor:
        if self.processor is None:
            levels = torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2)
            return self.network(levels.to(self.device))
        options: dict[str, Any] = {}
        if self.size:
            pictures = [p.resize((self.size,) * 2, Image.Resampling.BICUBIC) for p in pictures]
            options = {"do_resize": False, "do_center_crop": False}
        pixels = self.processor(pictures, return_tensors="pt", **options).pixel_values
        return self.network(pixel_values=pixels.to(self.device)).pooler_output.flatten(1)

    @torch.no_grad()
    def __call__(self, pictures: Iterable[Image.Image]) -> Tensor:
        """[n,F], on the CPU."""
        return torch.cat([torch.zeros(0), *(self._batch(b).cpu() for b in _batches(pictures))])

    def distance(self, ours: Tensor, reference: Tensor) -> float:
        given: Any = nn.Identity()
        given.num_features = ours.shape[1]
        metric = self.metrics.FrechetInceptionDistance(given)
        metric.update(reference, real=True)
        metric.update(ours, real=False)
        return float(metric.compute())


class ClipScore:
    """100 times the cosine between each image and its prompt, floored at 0 and averaged."""

    def __init__(self, name: str, device: torch.device) -> None:
        with pretrained(f"the CLIP model {name}") as transformers:
            self.network = transformers.CLIPModel.from_pretrained(name).to(device)
            self.processor = transformers.CLIPProcessor.from_pretrained(name)

    @torch.no_grad()
    def __call__(self, pictures: Iterable[Image.Image], prompts: Sequence[str]) -> float:
        texts, scores = iter(prompts), []
        longest = self.network.config.text_config.max_position_embeddings
        for batch in _batches(pictures):
            inputs = self.processor(
                images=batch, text=list(itertools.islice(texts, len(batch))),
                return_tensors="pt", padding=True, truncation=True, max_length=longest,
            )  # fmt: skip
            out = self.network(**inputs.to(self.network.device))
            scores.append(F.cosine_similarity(out.image_embeds, out.text_embeds).clamp(min=0))
        return 100 * float(torch.cat(scores).mean())
