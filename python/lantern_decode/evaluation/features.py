"""The networks that look at images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..errors import BadValue
from ..extras import need, pretrained
from ..io.checkpoints import first_line


class Inception:
    """FID's network, from torch-fidelity, which resizes images as the original code does.

    torchmetrics wraps the same network, but its newer versions antialias by default.
    """

    def __init__(self, device: torch.device) -> None:
        extractor = need("torch_fidelity", "fid").FeatureExtractorInceptionV3
        try:
            self.network = extractor("inception-v3-compat", ["2048"]).to(device).eval()
        except OSError as error:
            raise BadValue(f"cannot fetch Inception's weights: {first_line(error)}") from error
        self.device = device

    @torch.no_grad()
    def __call__(self, pictures: list[Image.Image]) -> Tensor:
        levels = torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2).contiguous()
        return self.network(levels.to(self.device))[0].cpu()


class Pooled:
    """The pooled output of any vision model in transformers, [n,F]."""

    def __init__(self, name: str, size: int | None, device: torch.device) -> None:
        self.device = device
        self.size = size
        with pretrained(f"the feature network {name}") as transformers:
            # By its own module: in transformers 5.17 the top-level name insists on torchvision.
            auto = need("transformers.models.auto.image_processing_auto", "sweep")
            self.processor = auto.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            network, loading = transformers.AutoModel.from_pretrained(
                name, trust_remote_code=False, output_loading_info=True
            )
            if any("pooler" in key for key in loading["missing_keys"]):
                raise BadValue("it has no trained pooling layer, so its features would be random")
            self.network = network.to(device, torch.float32)
            self([Image.new("RGB", (32, 32))])  # a network that cannot serve should fail now

    @torch.no_grad()
    def __call__(self, pictures: list[Image.Image]) -> Tensor:
        options: dict[str, Any] = {}
        if self.size:
            pictures = [p.resize((self.size,) * 2, Image.Resampling.BICUBIC) for p in pictures]
            options = {"do_resize": False, "do_center_crop": False}
        pixels = self.processor(pictures, return_tensors="pt", **options).pixel_values
        return self.network(pixel_values=pixels.to(self.device)).pooler_output.flatten(1).cpu()


class ClipScore:
    """100 times the cosine between each image and its prompt, floored at 0."""

    def __init__(self, name: str, device: torch.device) -> None:
        with pretrained(f"the CLIP model {name}") as transformers:
            self.network = transformers.CLIPModel.from_pretrained(name).to(device, torch.float32)
            self.processor = transformers.CLIPProcessor.from_pretrained(name)

    def __call__(self, pictures: list[Image.Image], prompts: Sequence[int | str]) -> Tensor:
        longest = self.network.config.text_config.max_position_embeddings
        inputs = self.processor(
            images=pictures,
            text=list(prompts),
            return_tensors="pt",
            padding=True,
            truncation=True,
            max_length=longest,
        )
        out = self.network(**inputs.to(self.network.device))
        return 100 * F.cosine_similarity(out.image_embeds, out.text_embeds).clamp(min=0)
