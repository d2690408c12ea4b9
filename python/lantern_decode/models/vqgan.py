"""The VQGAN that turns pixels into codes and back, for LlamaGen's and Chameleon's checkpoints."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lantern_kernels.nn import conv3x3

from ..errors import BadValue
from ..io.checkpoints import check_finite, check_shapes
from .weights import assign, weightless

_PARTS = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.", "quantize.embedding.")
_TAMING_MIDDLE = ("block_1", "attn_1", "block_2")


@dataclass(frozen=True)
class VQConfig:
    """The defaults are LlamaGen's VQ-16."""

    codes: int = 16384
    code_dim: int = 8
    widths: tuple[int, ...] = (128, 128, 256, 256, 512)  # a level each, finest first
    latent: int = 256
    blocks: int = 2  # residual blocks an encoder level; the decoder has one more
    attention: tuple[int, ...] = (4,)  # levels with attention after each block
    normalize: bool = True  # whether codes live on the unit sphere


def _norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(32, width), width, eps=1e-6)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1 = _norm(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2 = _norm(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.nin_shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = conv3x3(x, self.conv1.weight, self.conv1.bias, norm=self.norm1)
        shortcut = self.nin_shortcut(x)
        return conv3x3(y, self.conv2.weight, self.conv2.bias, norm=self.norm2, residual=shortcut)


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _norm(width)
        self.q = nn.Conv2d(width, width, 1)
        self.k = nn.Conv2d(width, width, 1)
        self.v = nn.Conv2d(width, width, 1)
        self.proj_out = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(x)
        q, k, v = (f(y).flatten(2).mT[:, None].contiguous() for f in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(q, k, v)  # [B,1,H*W,C]: a single head
        return x + self.proj_out(y[:, 0].mT.reshape(x.shape))


class _Downsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)))


class _Upsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return conv3x3(x, self.conv.weight, self.conv.bias, upsample=True)


class _Level(nn.Module):
    def __init__(self, config: VQConfig, level: int, inputs: int, *, encoding: bool) -> None:
        super().__init__()
        width = config.widths[level]
        blocks = config.blocks + (not encoding)
        self.res = nn.ModuleList(_Residual(width if i else inputs, width) for i in range(blocks))
        attend = _Attention if level in config.attention else nn.Identity
        self.attn = nn.ModuleList(attend(width) for _ in range(blocks))
        shrinks = encoding and level < len(config.widths) - 1
        grows = not encoding and level > 0
        self.downsample = _Downsample(width) if shrinks else nn.Identity()
        self.upsample = _Upsample(width) if grows else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        for residual, attend in zip(self.res, self.attn, strict=True):
            x = attend(residual(x))
        return self.upsample(self.downsample(x))


class _Coder(nn.Module):
    """The encoder, or its mirror image."""

    def __init__(self, config: VQConfig, *, encoding: bool) -> None:
        super().__init__()
        self.encoding = encoding
        levels = list(range(len(config.widths)))[:: 1 if encoding else -1]
        width = config.widths[levels[0]]
        deepest = config.widths[-1]
        self.conv_in = nn.Conv2d(3 if encoding else config.latent, width, 3, padding=1)
        self.mid = nn.Sequential(
            _Residual(deepest, deepest), _Attention(deepest), _Residual(deepest, deepest)
        )
        self.conv_blocks = nn.Sequential()
        for level in levels:
            self.conv_blocks.append(_Level(config, level, width, encoding=encoding))
            width = config.widths[level]
        self.norm_out = _norm(width)
        self.conv_out = nn.Conv2d(width, config.latent if encoding else 3, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_in(x)
        x = self.mid(self.conv_blocks(x)) if self.encoding else self.conv_blocks(self.mid(x))
        return conv3x3(x, self.conv_out.weight, self.conv_out.bias, norm=self.norm_out)


class VQGAN(nn.Module):
    """Its `state_dict()` has LlamaGen's key names."""

    def __init__(self, config: VQConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = _Coder(config, encoding=True)
        self.decoder = _Coder(config, encoding=False)
        self.quant_conv = nn.Conv2d(config.latent, config.code_dim, 1)
        self.post_quant_conv = nn.Conv2d(config.code_dim, config.latent, 1)
        self.quantize = nn.ModuleDict({"embedding": nn.Embedding(config.codes, config.code_dim)})

    @classmethod
    def from_state_dict(
        cls, state: Mapping[str, Tensor], device: torch.device | str = "cpu"
    ) -> "VQGAN":
        """A frozen fp32 VQGAN sized from `state`. Raises ValueError if `state` is not one.

        The key names tell the families apart: LlamaGen normalises its codebook, and checkpoints
        with taming-transformers' names, such as Chameleon's, do not.
        """
        weights = {key: value for key, value in state.items() if key.startswith(_PARTS)}
        check_finite(weights)
        levels = len(_indices(weights, "encoder.down."))  # none under LlamaGen's names
        if levels:
            weights = {_from_taming(key, levels): value for key, value in weights.items()}

        def spell(key: str) -> str:
            return _to_taming(key, levels) if levels else key

        try:
            with weightless():
                model = cls(_read_config(weights, normalize=not levels))
        except KeyError as missing:
            raise BadValue(f"it is not a VQGAN: it has no {spell(missing.args[0])}") from None
        check_shapes(weights, model.state_dict(), spell)
        assign(model, weights, torch.device(device), torch.float32)
        return model

    @property
    def stride(self) -> int:
        """Pixels along one side of a token."""
        return 2 ** (len(self.config.widths) - 1)

    @property
    def codebook(self) -> Tensor:
        """[C,D], as the decoder sees it: find neighbors in this."""
        codes = self.quantize.get_parameter("embedding.weight")
        return F.normalize(codes, dim=1) if self.config.normalize else codes

    def latents(self, pixels: Tensor) -> Tensor:
        """[B,3,H,W] in [-1, 1] to the unquantised [B,rows,columns,D]."""
        z = self.quant_conv(self.encoder(pixels.to(self.quant_conv.weight))).permute(0, 2, 3, 1)
        return F.normalize(z, dim=-1) if self.config.normalize else z

    def nearest(self, latents: Tensor) -> Tensor:
        """[...,D] to the ids [...] of the nearest codes."""
        codes = self.codebook.float()
        return (codes.square().sum(1) - 2 * latents.float() @ codes.T).argmin(-1)

    def render(self, latents: Tensor) -> Tensor:
        """[B,rows,columns,D] to [B,3,H,W]."""
        return self.decoder(self.post_quant_conv(latents.permute(0, 3, 1, 2)))

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """[B,3,H,W] in [-1, 1] to int64 [B,rows*columns], row by row."""
        shape = list(pixels.shape)
        if len(shape) != 4 or shape[1] != 3 or shape[2] % self.stride or shape[3] % self.stride:
            raise BadValue(f"pixels must be [B,3,H,W] in multiples of {self.stride}, not {shape}")
        return self.nearest(self.latents(pixels)).flatten(1)

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        """[B,rows,columns], or [B,T] for a square, to [B,3,H,W]: about [-1, 1], not clamped."""
        if tokens.ndim == 2 and (side := math.isqrt(tokens.shape[1])) ** 2 == tokens.shape[1]:
            tokens = tokens.unflatten(1, (side, side))
        if tokens.ndim != 3:
            raise BadValue(f"tokens must be a square or [B,rows,columns], not {[*tokens.shape]}")
        codes = self.codebook
        return self.render(F.embedding(tokens.to(codes.device), codes))


def _indices(weights: Mapping[str, Tensor], prefix: str) -> set[str]:
    return {key.removeprefix(prefix).split(".")[0] for key in weights if key.startswith(prefix)}


def _from_taming(key: str, levels: int) -> str:
    key = re.sub(r"\.up\.(\d+)\.", lambda m: f".conv_blocks.{levels - 1 - int(m[1])}.", key)
    key = key.replace(".down.", ".conv_blocks.").replace(".block.", ".res.")
    for index, name in enumerate(_TAMING_MIDDLE):
        key = key.replace(f".mid.{name}.", f".mid.{index}.")
    return key


def _to_taming(key: str, levels: int) -> str:
    key = re.sub(
        r"^decoder.conv_blocks.(\d+)", lambda m: f"decoder.up.{levels - 1 - int(m[1])}", key
    )
    key = key.replace(".conv_blocks.", ".down.").replace(".res.", ".block.")
    return re.sub(r"(?<=\.mid\.)[012]\b", lambda m: _TAMING_MIDDLE[int(m[0])], key)


def _read_config(weights: Mapping[str, Tensor], *, normalize: bool) -> VQConfig:
    codebook = weights["quantize.embedding.weight"]
    count = max(1, len(_indices(weights, "encoder.conv_blocks.")))
    levels = [f"encoder.conv_blocks.{level}." for level in range(count)]
    return VQConfig(
        codes=codebook.shape[0],
        code_dim=codebook.shape[-1],
        widths=tuple(len(weights[level + "res.0.conv1.weight"]) for level in levels),
        latent=len(weights["encoder.conv_out.weight"]),
        blocks=len(_indices(weights, levels[0] + "res.")),
        attention=tuple(i for i, level in enumerate(levels) if _indices(weights, level + "attn.")),
        normalize=normalize,
    )
