"""The EAGLE network, which guesses the target's next state, and LANTERN's files for it."""

from pathlib import Path

import torch
from torch import Tensor, nn

from lantern_kernels.nn import Rotary

from ..io import checkpoints, files
from .base import Context, ImageModel, Prefix, Shape
from .layers import TRANSFORMERS_KEYS, Attention, Block, Linear, split_blocks, stack_blocks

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
        self.shape, self.eps = shape._replace(layers=1), eps
        self.embed_tokens = nn.Embedding(rows, shape.width)
        self.fc = Linear(2 * shape.width, shape.width, bias=bias)
        self.layers = nn.ModuleList([Block(shape, eps, input_norm=input_norm, head_norm=head_norm)])

    def forward(self, ids: Tensor, states: Tensor, rotary: Rotary, context: Context) -> Tensor:
        """`ids` [R,M] and the states before them [R,M,width], to the states after them."""
        inputs = torch.cat([self.embed_tokens(ids).to(states.dtype), states], -1)
        return self.run(inputs, rotary, context)

    def run(self, inputs: Tensor, rotary: Rotary, context: Context) -> Tensor:
        """The same, for `inputs` [R,M,2*width] that hold each embedding and then its state."""
        x = self.fc(inputs)
        x, change = self.layers[0](x, None, Attention(context, rotary, x), 0)
        return x + change


def drafter_vocabulary(model: ImageModel) -> int:
    """The rows of a drafter's embedding table."""
    return model.drafter_vocabulary


def drafter_embedding(model: ImageModel) -> Tensor:
    """The embedding table that a new drafter starts with."""
    return model.drafter_embedding()


def drafter_ids(model: ImageModel, tokens: Tensor) -> Tensor:
    """The model's tokens as rows of that table."""
    return model.drafter_ids(tokens)


def drafter_start(model: ImageModel, prefix: Prefix) -> Tensor:
    """[R]: the first slot that a drafter attends to."""
    return prefix.drafter_start


def read_sequence(
    network: nn.Module,
    model: ImageModel,
    prefix: Prefix,
    tokens: Tensor,
    states: Tensor,
    cache: Tensor | None = None,
) -> Tensor:
    """Runs an `Eagle` over a prefix and `tokens` [R,T], given the target's P + T - 1 states."""
    ids = torch.cat([prefix.drafter_ids[:, 1:], model.drafter_ids(tokens)], 1)
    context = Context(prefix.drafter_start, prefix.shift + 1, cache)
    return network(ids, states, model.rotary, context)


def load_drafter(name: str | Path, model: ImageModel) -> Eagle:
    """Loads a drafter for `model` from a folder or hub name in LANTERN's layout."""
    path = checkpoints.locate(name)
    config = checkpoints.read_config(path)
    if config.get("lantern_kernels_format", FORMAT) != FORMAT:
        raise ValueError(f"{name} was saved by a newer lantern-kernels; upgrade to read it")
    weights = checkpoints.read_weights(path)
    try:
        weights = {key: value for key, value in weights.items() if not key.endswith("inv_freq")}
        found = len(weights["fc.weight"]), len(weights["embed_tokens.weight"])
        needed = model.shape.width, model.drafter_vocabulary
        if found != needed:
            raise ValueError(f"its width and vocabulary are {found}, and the model's are {needed}")
        heads, head_dim = model.shape.heads, model.shape.head_dim
        if config.get("num_attention_heads", heads) != heads:
            raise ValueError(f"it has {config['num_attention_heads']} heads, and the model {heads}")
        kv_heads = max(1, len(weights["layers.0.self_attn.k_proj.weight"]) // head_dim)
        inner = weights["layers.0.mlp.down_proj.weight"].shape[-1]
        for key in [key for key in weights if "q_norm" in key or "k_norm" in key]:
            count = heads if "q_norm" in key else kv_heads  # Lumina's heads share their rows
            rows = torch.atleast_2d(weights[key])
            weights[key] = rows.repeat_interleave(max(1, count // len(rows)), 0)
        with torch.device("meta"):
            network = Eagle(
                model.shape._replace(kv_heads=kv_heads, inner=inner),
                needed[1],
                config.get("rms_norm_eps", 1e-6),
                input_norm="layers.0.input_layernorm.weight" in weights,
                head_norm="layers.0.self_attn.q_norm.weight" in weights,
                bias="fc.bias" in weights,
            )
        wanted = split_blocks(network.state_dict(), TRANSFORMERS_KEYS, network.shape)
        checkpoints.check_shapes(weights, wanted)  # under the file's own key names
        weights = stack_blocks(weights, TRANSFORMERS_KEYS)
        checkpoints.assign(network, weights, model.device, model.dtype)
    except KeyError as error:
        raise ValueError(f"{name} is not an EAGLE drafter: it has no {error.args[0]}") from None
    except ValueError as error:
        raise ValueError(f"{name} is not a drafter for this model: {error}") from None
    return network


def save_drafter(network: Eagle, folder: Path, dtype: torch.dtype) -> None:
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
    weights = {key: value.to(dtype) for key, value in network.state_dict().items()}
    files.write_json(folder / "config.json", config)
    weights = split_blocks(weights, TRANSFORMERS_KEYS, shape)
    files.write_tensors(folder / "model.safetensors", weights, {"format": "pt"})
