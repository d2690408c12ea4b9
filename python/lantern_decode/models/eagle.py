"""The EAGLE network, which guesses the target's next state, and LANTERN's files for it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lantern_kernels.nn import Rotary

from ..errors import BadValue
from ..io import checkpoints, files
from .base import Context, ImageModel, Prefix, Shape
from .builtin import drafter_folder
from .chameleon import Chameleon
from .layers import TRANSFORMERS_KEYS, Block, place, split_blocks
from .llamagen import LlamaGen
from .llamagen_settings import positive, recorded_grid
from .products import Linear
from .stack import run_blocks
from .weights import weightless

FORMAT = 1  # "lantern_kernels_format" in config.json; LANTERN's own folders have none


class Eagle(nn.Module):
    """Slot j reads the target's state at j and its token at j + 1, at that token's position."""

    def __init__(
        self,
        shape: Shape,
        rows: int,
        eps: float = 1e-6,
        *,
        input_norm: bool = False,
        head_norm: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.shape = shape._replace(layers=1)
        self.eps = eps
        self.embed_tokens = nn.Embedding(rows, shape.width)
        self.fc = Linear(2 * shape.width, shape.width, bias=bias)
        self.layers = nn.ModuleList([Block(shape, eps, input_norm=input_norm, head_norm=head_norm)])

    def forward(self, ids: Tensor, states: Tensor, rotary: Rotary, context: Context) -> Tensor:
        """`ids` [R,M] and the states before them [R,M,width], to the states after them."""
        inputs = torch.cat([self.embed_tokens(ids).to(states.dtype), states], -1)
        return self.run(inputs, rotary, context)

    def run(self, inputs: Tensor, rotary: Rotary, context: Context) -> Tensor:
        """The same, for `inputs` [R,M,2*width] that hold each embedding and then its state."""
        return run_blocks(self.layers, None, self.fc(inputs), rotary, context)


# Each family's drafters read what LANTERN's published ones do. Chameleon's embed the model's whole
# vocabulary and read the prompt. The others embed image tokens, and read token 0 for the prompt.


def drafter_vocabulary(model: ImageModel) -> int:
    """The rows of a drafter's embedding table."""
    return model.embed_tokens.num_embeddings if isinstance(model, Chameleon) else model.vocabulary


def drafter_embedding(model: ImageModel) -> Tensor:
    """The embedding table that a new drafter starts with."""
    if isinstance(model, Chameleon):
        return model.embed_tokens.weight
    return model.embed(torch.arange(model.vocabulary, device=model.device)[None])[0]


def drafter_ids(model: ImageModel, tokens: Tensor) -> Tensor:
    """The model's tokens as rows of that table."""
    return model.ids[tokens] if isinstance(model, Chameleon) else tokens


def drafter_start(model: ImageModel, prefix: Prefix) -> Tensor:
    """[R]: the first slot that a drafter attends to. LlamaGen's do not mask a caption's padding."""
    return torch.zeros_like(prefix.start) if isinstance(model, LlamaGen) else prefix.start


def read_sequence(
    network: nn.Module,
    model: ImageModel,
    prefix: Prefix,
    tokens: Tensor,
    states: Tensor,
    cache: Tensor | None = None,
) -> Tensor:
    """Runs an `Eagle` over a prefix and `tokens` [R,T], given the target's P + T - 1 states."""
    prompt = prefix.ids if isinstance(model, Chameleon) else None
    if prompt is None:
        prompt = tokens.new_zeros(prefix.embeds.shape[:2])
    ids = torch.cat([prompt[:, 1:], drafter_ids(model, tokens)], 1)
    context = Context(drafter_start(model, prefix), prefix.shift + 1, cache)
    return network(ids, states, model.rotary, context)


def _check_grid(config: Mapping[str, Any], model: LlamaGen) -> None:
    """LlamaGen's rotation depends on the grid, so a drafter serves only its own."""
    kind = config.get("input_type")  # LANTERN's: classes, or captions at stage 1 or 2
    if kind in ("c2i", "t2i", "t2i2") and (kind == "c2i") != bool(model.labels):
        reads = "classes" if model.labels else "captions"
        raise BadValue(f"its input_type is {kind}, and the model reads {reads}")
    grid = recorded_grid(config)
    if not grid and kind == "t2i2":
        grid = 32
    if not grid and kind == "t2i":
        grid = min(16, model.grid_size[0])  # its rotary table ends there
    if grid not in (0, model.grid):
        raise BadValue(f"it was trained on a grid of {grid}, and the model's is {model.grid}")


def _build(weights: dict[str, Tensor], config: Mapping[str, Any], model: ImageModel) -> Eagle:
    """A weightless network of these weights' sizes."""
    found = len(weights["fc.weight"]), len(weights["embed_tokens.weight"])
    needed = model.shape.width, drafter_vocabulary(model)
    if found != needed:
        raise BadValue(f"its width and vocabulary are {found}, and the model's are {needed}")
    heads = config.get("num_attention_heads", model.shape.heads)
    if heads != model.shape.heads:
        raise BadValue(f"it has {heads} heads, and the model {model.shape.heads}")
    if isinstance(model, LlamaGen):
        _check_grid(config, model)
    kv_heads = max(1, len(weights["layers.0.self_attn.k_proj.weight"]) // model.shape.head_dim)
    inner = weights["layers.0.mlp.down_proj.weight"].shape[-1]
    with weightless():
        return Eagle(
            model.shape._replace(kv_heads=kv_heads, inner=inner),
            needed[1],
            positive(config, "rms_norm_eps", default=1e-6),
            input_norm="layers.0.input_layernorm.weight" in weights,
            head_norm="layers.0.self_attn.q_norm.weight" in weights,
            bias="fc.bias" in weights,
        )


def load_drafter(name: str | Path, model: ImageModel) -> Eagle:
    """Loads a drafter for `model` from a folder or hub name in LANTERN's layout, or "demo"."""
    path = checkpoints.locate(drafter_folder(name))
    config = checkpoints.read_config(path)
    if config.get("lantern_kernels_format", FORMAT) != FORMAT:
        raise BadValue(f"{name} was saved by a newer lantern-kernels; upgrade to read it")
    weights = checkpoints.read_weights(path)
    weights = {key: value for key, value in weights.items() if not key.endswith("inv_freq")}
    try:
        network = _build(weights, config, model)
        for key in [key for key in weights if "q_norm" in key or "k_norm" in key]:
            heads = network.shape.heads if "q_norm" in key else network.shape.kv_heads
            rows = torch.atleast_2d(weights[key])  # Lumina's heads share their rows
            weights[key] = rows.repeat_interleave(max(1, heads // len(rows)), 0)
        wanted = split_blocks(network.state_dict(), TRANSFORMERS_KEYS, network.shape)
        checkpoints.check_shapes(weights, wanted)  # under the file's own key names
    except KeyError as error:
        raise BadValue(f"{name} is not an EAGLE drafter: it has no {error.args[0]}") from None
    except BadValue as error:
        raise BadValue(f"{name} is not a drafter for this model: {error}") from None
    if model.device.type != "meta":  # an outline of a model gets an outline of its drafter
        place(network, weights, model.device, model.weight_dtype, TRANSFORMERS_KEYS)
    return network


def save_drafter(
    network: Eagle, folder: Path, dtype: torch.dtype, model: ImageModel | None = None
) -> None:
    """`model` is the one that it was trained for."""
    shape = network.shape
    config = {
        "lantern_kernels_format": FORMAT,
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "num_hidden_layers": 1,
        "rms_norm_eps": network.eps,
        "vocab_size": network.embed_tokens.num_embeddings,
    }
    if isinstance(model, LlamaGen):
        config["grid"] = model.grid
    weights = {key: value.to(dtype) for key, value in network.state_dict().items()}
    files.write_json(folder / "config.json", config)
    weights = split_blocks(weights, TRANSFORMERS_KEYS, shape)
    files.write_tensors(folder / "model.safetensors", weights, {"format": "pt"})
