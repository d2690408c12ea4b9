"""A text backbone that transformers loads, moved into our own blocks."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lantern_kernels.nn import Rotary

from ..errors import BadValue
from ..extras import pretrained
from ..io import checkpoints
from . import products
from .base import Context, ImageModel, Prefix, Prompt, Shape
from .grids import Grid
from .layers import TRANSFORMERS_KEYS, Block, SwinBlock, stack_blocks
from .stack import run_blocks
from .weights import assign, weightless

_SUPPORTED = {  # what `Block` can express. The other rotary types change with the length.
    "model_type": ("llama", "chameleon", "emu3_text_model"),
    "hidden_act": ("silu", "swish"),
    "rope_type": ("default", "linear", "llama3", "yarn"),
    "partial_rotary_factor": (1.0,),
}


def _check_config(config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise BadValue("its weights are quantised, and only floating-point ones are supported")
    text = config.get_text_config().to_dict()
    settings = text | (text.get("rope_parameters") or {})
    for key, allowed in _SUPPORTED.items():
        if settings.get(key) not in (None, *allowed):
            choices = ", ".join(map(repr, allowed))
            raise BadValue(f"its {key} is {settings[key]!r}, and the supported are: {choices}")


def _shape(config: Any) -> Shape:
    heads = config.num_attention_heads
    return Shape(
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=config.num_key_value_heads or heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        width=config.hidden_size,
        inner=config.intermediate_size,
    )


def _take_block(layer: nn.Module, shape: Shape, config: Any) -> Block:
    state = stack_blocks(layer.state_dict(prefix="layers.0."), TRANSFORMERS_KEYS)
    state = {key.removeprefix("layers.0."): value for key, value in state.items()}
    with weightless():
        block = (SwinBlock if getattr(config, "swin_norm", False) else Block)(
            shape,
            config.rms_norm_eps,
            head_norm="q_norm.weight" in state,
            attention_bias="qkv.bias" in state,
            mlp_bias="down.bias" in state,
        )
    assign(block, state, state["qkv.weight"].device, state["qkv.weight"].dtype)
    return block


def _stored_dtype(folder: Path) -> torch.dtype:
    """The narrowest that holds every weight in `folder` as it is."""
    dtypes = {w.dtype for w in checkpoints.read_weights(folder).values() if w.is_floating_point()}
    return dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else torch.float32


class Backbone(ImageModel):
    """A family sets `architecture`, and its `__init__` keeps the parts of it that it needs."""

    architecture: str  # the class in transformers
    special_tokens: tuple[str, ...] = ()  # the attributes that its tokenizer must have

    def __init__(self, backbone: Any, tokenizer: Any, *, codes: int, grid: Grid) -> None:
        config = backbone.config
        super().__init__(_shape(config), codes=codes, grid=grid)
        self.tokenizer = tokenizer
        self.positions: int = config.max_position_embeddings
        self.embed_tokens = backbone.embed_tokens
        self.layers = nn.ModuleList()
        while backbone.layers:  # each is freed as it goes, so the weights are never held twice
            self.layers.append(_take_block(backbone.layers.pop(0), self.shape, config))
        self.norm = nn.RMSNorm(self.shape.width, config.rms_norm_eps)
        self.norm.weight = backbone.norm.weight
        rotary = backbone.rotary_emb
        self.rotary = Rotary(rotary.inv_freq.float(), float(rotary.attention_scaling))

    @classmethod
    @abstractmethod
    def wrap(cls, model: Any, tokenizer: Any, grid: Grid | None) -> "Backbone":
        """Takes transformers' `model` apart."""

    @abstractmethod
    def prompt_ids(self, prompt: str) -> tuple[list[int], list[int]]:
        """The ids before the image, with the prompt and without it."""

    @classmethod
    def repair(cls, model: Any, folder: Path, keys: set[str]) -> set[str]:
        """A chance to load weights whose shapes transformers refused. Returns those still left."""
        return keys

    @classmethod
    def uses(cls, key: str) -> bool:
        """Whether a checkpoint must hold this weight."""
        return True

    @classmethod
    def outline(cls, folder: Path, tokenizer: Any, grid: Grid | None) -> "Backbone":
        """The model that `folder`'s config describes, with no weights."""
        with pretrained(str(folder)) as transformers:
            architecture = getattr(transformers, cls.architecture)
            config = architecture.config_class.from_pretrained(folder)
            _check_config(config)
            with weightless():
                model = architecture(config)
            for token in cls.special_tokens:
                if getattr(tokenizer, token, None) is None:
                    raise BadValue(
                        f"its tokenizer has no {token}, so it is not {cls.__name__}'s; name the "
                        "right one with --tokenizer"
                    )
            return cls.wrap(model.requires_grad_(False), tokenizer, grid)

    @classmethod
    def load(
        cls,
        folder: Path,
        tokenizer: Any,
        grid: Grid | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> "Backbone":
        checkpoints.weight_files(folder)
        floats = products.activation_dtype(dtype)
        with pretrained(str(folder)) as transformers:
            model, report = getattr(transformers, cls.architecture).from_pretrained(
                folder,
                # Blocks go to int16 from 16 bits as they are: fp32 would take twice the memory.
                dtype=_stored_dtype(folder) if dtype == torch.int16 else dtype,
                key_mapping={checkpoints.WRAPPERS: ""},
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
            # transformers would fill these with random numbers.
            wrong = cls.repair(model, folder, {entry[0] for entry in report["mismatched_keys"]})
            wrong |= {key for key in report["missing_keys"] if cls.uses(key)}
            if wrong:
                raise BadValue(f"its {min(wrong)} is missing or has the wrong shape")
            # The weights are views of their files, and a file stays in memory while one is left.
            for key, weight in model.model.named_parameters():
                if cls.uses(key) and ".layers." not in f".{key}":  # a layer is copied into a block
                    weight.data = weight.data.to(floats, copy=True)
            wrapped = cls.wrap(model.requires_grad_(False), tokenizer, grid)
            if not wrapped.needs_vq:
                checkpoints.check_finite(dict(model.model.vqmodel.named_parameters("vqmodel")))
        products.pack(wrapped.to(device), dtype)
        if dtype == torch.int16:
            wrapped.float()  # the norms and the biases
        return wrapped.eval().requires_grad_(False)

    def text_ids(self, text: str) -> list[int]:
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if max(ids, default=0) >= self.embed_tokens.num_embeddings:
            raise BadValue(f"the tokenizer is not this model's, which has no token {max(ids)}")
        return ids

    def check(self, prompt: Prompt) -> None:
        super().check(prompt)
        count = len(self.prompt_ids(str(prompt))[0])
        room = self.positions - (self.length - 1)  # the image's last token is never an input
        if count > room:
            raise BadValue(
                f"the prompt takes {count:,} tokens, and the model's {self.positions:,} positions "
                f"leave {room:,} beside the image"
            )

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
        return Prefix(self.embed_tokens(ids), slots - lengths, lengths, ids)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return run_blocks(self.layers, self.norm, x, self.rotary, context)
