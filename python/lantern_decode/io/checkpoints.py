"""Reading weights, and the settings saved with them, without running their code."""

import argparse
import json
import pickle
import re
import tarfile
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path, PosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from ..errors import BadValue
from .hub import FOLDER_FILES
from .hub import locate as locate

# What torch.compile, FSDP and activation checkpointing put in key names, at any depth.
WRAPPERS = r"(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
_HARMLESS: list[Any] = [argparse.Namespace, SimpleNamespace, PosixPath]  # trainers save their flags


class Checkpoint(NamedTuple):
    weights: dict[str, Tensor]
    settings: dict[str, Any]  # a trainer's flags, or a safetensors file's metadata


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # from bytes, any BOM is understood
    except (ValueError, RecursionError) as error:
        raise BadValue(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise BadValue(f"{path} must hold a JSON object")
    return value


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def read_config(path: Path) -> dict[str, Any]:
    """The config.json that belongs to a folder, or to a weights file in such a folder."""
    if not path.is_dir() and path.name not in FOLDER_FILES:
        return {}
    config = folder_of(path) / "config.json"
    return read_json(config) if config.exists() else {}


def read_metadata(path: Path) -> dict[str, str]:
    if path.suffix != ".safetensors":
        return {}
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    for name in FOLDER_FILES:
        if (path / name).exists():
            return [path / name]
        if (index := path / f"{name}.index.json").exists():
            shards = read_json(index).get("weight_map", {}).values()
            return [path / Path(shard).name for shard in sorted(set(shards))]
    raise BadValue(f"{path} holds neither {' nor '.join(FOLDER_FILES)}; name the weights file")


def _read_pickle(path: Path) -> Any:
    # Before 2.6, torch runs a TorchScript archive or an old tar file in spite of `weights_only`.
    zipped = zipfile.is_zipfile(path)
    if zipped:
        with zipfile.ZipFile(path) as archive:
            unsafe = any(name.endswith("constants.pkl") for name in archive.namelist())
    else:
        unsafe = tarfile.is_tarfile(path)
    if unsafe:
        raise pickle.UnpicklingError
    allowed = torch.serialization.get_safe_globals()
    torch.serialization.add_safe_globals([kind for kind in _HARMLESS if kind not in allowed])
    return torch.load(path, "cpu", weights_only=True, mmap=zipped)


def read_file(path: Path) -> Any:
    try:
        return load_file(path) if path.suffix == ".safetensors" else _read_pickle(path)
    except pickle.UnpicklingError as error:
        raise BadValue(f"{path} is not a checkpoint, or is one that would run code") from error
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # a damaged file can fail anywhere in the readers
        raise BadValue(f"{path} is truncated or not a checkpoint: {first_line(error)}") from error


def _read_settings(state: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key in ("hyper_parameters", "config", "model_args", "args"):
        saved = state.get(key)
        if isinstance(saved, argparse.Namespace | SimpleNamespace):
            saved = vars(saved)
        if isinstance(saved, Mapping):
            settings |= saved
    return settings


def read_checkpoint(path: Path) -> Checkpoint:
    weights: dict[str, Tensor] = {}
    settings: dict[str, Any] = {}
    for file in weight_files(path):
        state = read_file(file)
        if not isinstance(state, Mapping):
            raise BadValue(f"{file} holds no named weights")
        settings |= read_metadata(file) | _read_settings(state)
        for wrapper in ("model", "module", "state_dict", "model_state_dict", "ema"):
            if isinstance(state.get(wrapper), Mapping):
                state = state[wrapper]
        for key, value in state.items():
            if isinstance(value, Tensor):
                weights[re.sub(r"^(module\.)+", "", re.sub(WRAPPERS, "", str(key)))] = value
    return Checkpoint(weights, settings)


def read_weights(path: Path) -> dict[str, Tensor]:
    return read_checkpoint(path).weights


def check_shapes(
    weights: Mapping[str, Tensor], wanted: Mapping[str, Tensor], spell: Callable[[str], str] = str
) -> None:
    """Raises ValueError at the first difference. `spell` gives a key as the file has it."""
    for key in [*sorted(wanted), *sorted(weights.keys() - wanted.keys())]:
        found, needed = (list(d[key].shape) if key in d else "absent" for d in (weights, wanted))
        if found != needed:
            raise BadValue(f"its {spell(key)} is {found} and should be {needed}")


def check_finite(weights: Mapping[str, Tensor]) -> None:
    """For pixel decoders, where nothing else would notice: NaN pixels are saved as black."""
    for key, value in weights.items():
        # A finite sum is proof enough, in a tenth of the time.
        if not value.sum().isfinite() and not value.isfinite().all():
            raise BadValue(f"its {key} holds NaN or infinity, so the file is damaged")
