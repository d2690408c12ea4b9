"""What LlamaGen's weights do not show: the grid, the heads, the epsilon and the rotary base."""

import math
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import BadValue
from ..io import checkpoints
from .assumptions import AssumedSetting, hints, likely_grid, own_name, unknown
from .base import Shape

_PIXELS = (256, 384, 448, 512)  # the sizes that its trainer offers
_SIZES = {
    "B": Shape(12, 12, 12, 64, 768, 2048),
    "L": Shape(24, 16, 16, 64, 1024, 2816),
    "XL": Shape(36, 20, 20, 64, 1280, 3584),
    "XXL": Shape(48, 24, 24, 64, 1536, 4096),
    "1B": Shape(22, 32, 32, 64, 2048, 5632),
    "XXXL": Shape(48, 40, 40, 64, 2560, 6912),
    "3B": Shape(24, 32, 32, 100, 3200, 8704),
    "7B": Shape(32, 32, 32, 128, 4096, 11008),
}


class Published(NamedTuple):
    shape: Shape
    grid: int
    captions: bool


PUBLISHED = {
    "FoundationVision/LlamaGen/c2i_B_256.pt": Published(_SIZES["B"], 16, False),
    "FoundationVision/LlamaGen/c2i_B_384.pt": Published(_SIZES["B"], 24, False),
    "FoundationVision/LlamaGen/c2i_L_256.pt": Published(_SIZES["L"], 16, False),
    "FoundationVision/LlamaGen/c2i_L_384.pt": Published(_SIZES["L"], 24, False),
    "FoundationVision/LlamaGen/c2i_XL_384.pt": Published(_SIZES["XL"], 24, False),
    "FoundationVision/LlamaGen/c2i_XXL_384.pt": Published(_SIZES["XXL"], 24, False),
    "FoundationVision/LlamaGen/c2i_3B_384.pt": Published(_SIZES["3B"], 24, False),
    "peizesun/llamagen_t2i/t2i_XL_stage1_256.pt": Published(_SIZES["XL"], 16, True),
    "peizesun/llamagen_t2i/t2i_XL_stage2_512.pt": Published(_SIZES["XL"], 32, True),
    "jadohu/LlamaGen-T2I": Published(_SIZES["XL"], 16, True),
    "jadohu/LlamaGen-T2I-2": Published(_SIZES["XL"], 32, True),
}
_BY_OWN_NAME = {Path(name).stem.lower(): entry for name, entry in PUBLISHED.items()}


class Evidence(NamedTuple):
    """What a checkpoint shows of itself."""

    layers: int
    width: int
    captions: bool
    record: Mapping[str, Any]  # its trainer's flags or metadata, and what its rotary table implies


class Settings(NamedTuple):
    grid: int
    heads: int
    eps: float
    rope_base: float


def number(record: Mapping[str, Any], *keys: str) -> int:
    """The first of `keys` that is recorded as a whole number or a square's two sides, or 0."""
    for key in keys:
        if found := re.fullmatch(r"(\d+)(\.0)?|[\[(](\d+), \3[\])]", str(record.get(key))):
            return int(found[1] or found[3])
    return 0


def positive(record: Mapping[str, Any], *keys: str, default: float) -> float:
    for key in keys:
        if record.get(key) is not None:
            try:
                value = float(record[key])
            except (TypeError, ValueError):
                value = math.nan
            if not 0 < value < math.inf:
                raise BadValue(f"its {key} must be a positive number, not {record[key]!r}")
            return value
    return default


def recorded_grid(record: Mapping[str, Any]) -> int:
    if grid := number(record, "grid"):
        return grid
    tokens = number(record, "block_size")
    if tokens and math.isqrt(tokens) ** 2 == tokens:
        return math.isqrt(tokens)
    return number(record, "image_size") // (number(record, "downsample_size") or 16)


def _recorded_heads(record: Mapping[str, Any], evidence: Evidence) -> int:
    if heads := number(record, "heads", "n_head", "num_attention_heads"):
        return heads
    size = _SIZES.get(str(record.get("gpt_model")).removeprefix("GPT-"))  # its trainer's flag
    return size.heads if size and _has_shape(evidence, size) else 0


def _has_shape(evidence: Evidence, shape: Shape) -> bool:
    return (evidence.layers, evidence.width) == (shape.layers, shape.width)


def _config(path: Path, evidence: Evidence) -> dict[str, Any]:
    """The config.json in or beside `path`, unless it is a drafter's or another model's."""
    config = checkpoints.read_config(path)
    if not config and not path.is_dir():
        try:
            config = checkpoints.read_config(path.parent)
        except BadValue:  # some other program's file
            return {}
    sizes = {
        ("hidden_size", "dim"): evidence.width,
        ("num_hidden_layers", "n_layer"): evidence.layers,
    }
    fits = all(number(config, *keys) in (0, size) for keys, size in sizes.items())
    return config if fits and "lantern_kernels_format" not in config else {}


def _likely_heads(evidence: Evidence) -> int | str:
    for shape in _SIZES.values():
        if _has_shape(evidence, shape):
            return shape.heads
    return "N" if evidence.width % 64 else evidence.width // 64


def _likely_grid(names: list[str], evidence: Evidence) -> int:
    second_stage = evidence.captions and re.search("stage.?2|t2i.?2", " ".join(names).lower())
    return likely_grid(names, _PIXELS) or (32 if second_stage else 16)


def settle(path: Path, evidence: Evidence, grid: int | None, heads: int | None) -> Settings:
    """Takes each setting from the user, the file, its published name or its config, in turn."""
    name = own_name(path)
    config = _config(path, evidence)
    known_grid = recorded_grid(evidence.record)
    known_heads = _recorded_heads(evidence.record, evidence)
    if checkpoints.read_config(path):  # the config is this checkpoint's own
        known_grid = known_grid or recorded_grid(config)
        known_heads = known_heads or _recorded_heads(config, evidence)
    entry = _BY_OWN_NAME.get(name.lower())
    if entry and _has_shape(evidence, entry.shape) and entry.captions == evidence.captions:
        known_grid = known_grid or entry.grid
        known_heads = known_heads or entry.shape.heads
    if heads and known_heads and heads != known_heads:
        raise BadValue(f"it has {known_heads} heads, so --heads {heads} would draw noise")
    heads = heads or known_heads or _recorded_heads(config, evidence)
    # Files may share a config, so another size in this one's name leaves its grid open.
    if likely_grid([name], _PIXELS) in (0, recorded_grid(config)):
        known_grid = known_grid or recorded_grid(config)
    if grid and known_grid and grid != known_grid:
        message = f"{name} records grid {known_grid}, but --grid {grid} was given and is used"
        warnings.warn(message, AssumedSetting, stacklevel=2)
    grid = grid or known_grid

    likely: dict[str, object] = {}
    if not grid:
        likely["grid"] = _likely_grid(hints(path, config), evidence)
    if not heads:
        likely["heads"] = _likely_heads(evidence)
    if not grid or not heads:
        raise unknown("it", likely)
    if evidence.width % (4 * heads):
        raise BadValue(
            f"its width of {evidence.width} does not make {heads} heads of a multiple of 4"
        )
    record = {**config, **evidence.record}
    eps = positive(record, "rms_norm_eps", "norm_eps", default=1e-5)
    return Settings(grid, heads, eps, positive(record, "rope_base", default=10000.0))
