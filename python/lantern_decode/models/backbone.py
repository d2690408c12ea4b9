"""A transformers text backbone as an `ImageModel`, with its own layers and our attention."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ..extras import pretrained
from ..io import checkpoints, hub
from .base import Attend, ImageModel, Prefix, Prompt, Rotate, Shape
from .layers import fused

_ATTENTION = "lantern_tree"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    # `attend` owns the cache, so transformers is given none and its cache API is not needed.
    return attend(module.layer_idx, q, k, v).transpose(1, 2), None


@fused
def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return (x * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]).to(x.dtype)


def _load_tokenizer(folder: Path, name: str) -> Any:
    if not any((folder / file).exists() for file in _TOKENIZER_FILES):
        raise ValueError(
            f"{name} has no tokenizer files (tokenizer.json and tokenizer_config.json); copy them "
            "from the model that it was tuned from, or name that model with --tokenizer"
        )
    with pretrained(f"the tokenizer of {name}") as transformers:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


class Backbone(ImageModel):
    """A family sets `architecture`, and its `__init__` keeps the parts of it that it needs."""

    architecture: str  # the class in transformers
    drafters_read_text = False  # if not, they read token 0 in the prompt's slots

    def __init__(self, backbone: Any, tokenizer: Any) -> None:
        super().__init__()
        config = backbone.config
        config._attn_implementation = _ATTENTION
        self.backbone, self.tokenizer = backbone, tokenizer
        heads, width = config.num_attention_heads, config.hidden_size
        head_dim = getattr(config, "head_dim", None) or width // heads
        kv_heads, inner = config.num_key_value_heads or heads, config.intermediate_size
        self.shape = Shape(config.num_hidden_layers, heads, kv_heads, head_dim, width, inner)

    @classmethod
    @abstractmethod
    def wrap(cls, model: Any, tokenizer: Any, names: Sequence[str], grid: int | None) -> Self:
        """Takes transformers' `model` apart. `names` may tell the size that it was trained at."""

    @abstractmethod
    def prompt_ids(self, prompt: str) -> tuple[list[int], list[int]]:
        """The ids before the image, with the prompt and without it."""

    @classmethod
    def mend(cls, model: Any, folder: Path, keys: set[str]) -> set[str]:
        """A chance to load weights whose shapes transformers refused. Returns those still left."""
        return keys

    @classmethod
    def load(
        cls,
        folder: Path,
        names: Sequence[str],
        grid: int | None,
        tokenizer_name: str | Path | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> Self:
        checkpoints.weight_files(folder)
        source = hub.locate_tokenizer(tokenizer_name) if tokenizer_name else folder
        tokenizer = _load_tokenizer(source, str(tokenizer_name or folder))
        with pretrained(str(folder)) as transformers:
            transformers.AttentionInterface.register(_ATTENTION, _attention)
            model, report = getattr(transformers, cls.architecture).from_pretrained(
                folder,
                dtype=dtype,
                key_mapping={checkpoints.WRAPPERS: ""},
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
            # transformers would fill these with random numbers.
            wrong = cls.mend(model, folder, {entry[0] for entry in report["mismatched_keys"]})
            wrong |= {key for key in report["missing_keys"] if cls.uses(key)}
            if wrong:
                raise ValueError(f"its {min(wrong)} is missing or has the wrong shape")
            wrapped = cls.wrap(model.requires_grad_(False), tokenizer, names, grid)
            if not wrapped.needs_vq:
                checkpoints.check_finite(dict(model.model.vqmodel.named_parameters("vqmodel")))
        return wrapped.to(device).eval().requires_grad_(False)

    @classmethod
    def uses(cls, key: str) -> bool:
        """Whether a checkpoint must hold this weight."""
        return True

    def text_ids(self, text: str) -> list[int]:
        ids = self.tokenizer(text, add_special_tokens=False).input_ids
        if max(ids, default=0) >= self.backbone.embed_tokens.num_embeddings:
            raise ValueError(f"the tokenizer is not this model's, which has no token {max(ids)}")
        return ids

    def condition(self, prompts: Sequence[Prompt]) -> Prefix:
        with_prompt, without = zip(*(self.prompt_ids(str(p)) for p in prompts), strict=True)
        rows = [*with_prompt, *without]
        slots = max(map(len, rows))
        ids = torch.tensor([[0] * (slots - len(row)) + row for row in rows], device=self.device)
        lengths = torch.tensor([len(row) for row in rows], device=self.device)
        start = slots - lengths
        drafted = ids if self.drafters_read_text else torch.zeros_like(ids)
        return Prefix(self.backbone.embed_tokens(ids), start, lengths, drafted, start)

    def rotary(self, positions: Tensor) -> Rotate:
        cos, sin = self.backbone.rotary_emb(self.backbone.norm.weight, positions)
        return lambda q, k: (_rotate(q, cos, sin), _rotate(k, cos, sin))

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.backbone(
            inputs_embeds=x, position_ids=positions, use_cache=False, attend=attend
        ).last_hidden_state
