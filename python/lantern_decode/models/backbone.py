"""A text backbone that transformers loads, moved into our own blocks."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from lantern_kernels.nn import Rotary

from ..extras import pretrained
from ..io import checkpoints, hub
from .base import Context, ImageModel, Prefix, Prompt, Shape
from .layers import TRANSFORMERS_KEYS, Block, SwinBlock, run_blocks, stack_blocks

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SUPPORTED = {  # what `Block` can express. The other rotary types change with the length.
    "model_type": ("llama", "chameleon", "emu3_text_model"),
    "hidden_act": ("silu", "swish"),
    "rope_type": ("default", "linear", "llama3", "yarn"),
    "partial_rotary_factor": (1.0,),
}


def _check_config(config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise ValueError("its weights are quantised, and only floating-point ones are supported")
    text = config.get_text_config().to_dict()
    settings = text | (text.get("rope_parameters") or {})
    for key, allowed in _SUPPORTED.items():
        if settings.get(key) not in (None, *allowed):
            choices = ", ".join(map(repr, allowed))
            raise ValueError(f"its {key} is {settings[key]!r}, and the supported are: {choices}")


def _take_block(layer: nn.Module, shape: Shape, config: Any) -> Block:
    state = stack_blocks(layer.state_dict(prefix="layers.0."), TRANSFORMERS_KEYS)
    state = {key.removeprefix("layers.0."): value for key, value in state.items()}
    with torch.device("meta"):
        block = (SwinBlock if getattr(config, "swin_norm", False) else Block)(
            shape,
            config.rms_norm_eps,
            head_norm="q_norm.weight" in state,
            attention_bias="qkv.bias" in state,
            mlp_bias="down.bias" in state,
        )
    checkpoints.assign(block, state, torch.device("cpu"), state["qkv.weight"].dtype)
    return block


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
        self.embed_tokens, self.tokenizer = backbone.embed_tokens, tokenizer
        heads, width = config.num_attention_heads, config.hidden_size
        head_dim = getattr(config, "head_dim", None) or width // heads
        kv_heads, inner = config.num_key_value_heads or heads, config.intermediate_size
        self.shape = Shape(config.num_hidden_layers, heads, kv_heads, head_dim, width, inner)
        self.layers = nn.ModuleList()
        while backbone.layers:  # each is freed as it goes, so the weights are never held twice
            self.layers.append(_take_block(backbone.layers.pop(0), self.shape, config))
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.norm.weight = backbone.norm.weight
        rotary = backbone.rotary_emb
        self.rotary = Rotary(rotary.inv_freq.float(), float(rotary.attention_scaling))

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
            architecture = getattr(transformers, cls.architecture)
            _check_config(architecture.config_class.from_pretrained(folder))
            model, report = architecture.from_pretrained(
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
            # The weights are views of their files, and a file stays in memory while one is left.
            for key, weight in model.model.named_parameters():
                if ".layers." not in f".{key}":  # those are copied as they become blocks
                    weight.data = weight.data.clone()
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
        if max(ids, default=0) >= self.embed_tokens.num_embeddings:
            raise ValueError(f"the tokenizer is not this model's, which has no token {max(ids)}")
        return ids

    def condition(
        self, prompts: Sequence[Prompt], negatives: Sequence[Prompt | None] | None = None
    ) -> Prefix:
        pairs = [self.prompt_ids(str(prompt)) for prompt in prompts]
        rows = [ids for ids, _ in pairs]
        for (_, null), negative in zip(pairs, self.negatives(prompts, negatives), strict=True):
            rows.append(null if negative is None else self.prompt_ids(str(negative))[0])
        slots = max(map(len, rows))
        ids = torch.tensor([[0] * (slots - len(row)) + row for row in rows], device=self.device)
        lengths = torch.tensor([len(row) for row in rows], device=self.device)
        start = slots - lengths
        drafted = ids if self.drafters_read_text else torch.zeros_like(ids)
        return Prefix(self.embed_tokens(ids), start, lengths, drafted, start)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return run_blocks(self.layers, self.norm, x, self.rotary, context)
