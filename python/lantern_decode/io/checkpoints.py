"""Finding weights by path or hub name, and reading them without running their code."""

import argparse
import json
import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_FOLDER_FILES = ("model.safetensors", "pytorch_model.bin")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?")


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _ask_hub(name: str | Path, function: str, *args: str, **options: Any) -> Any:
    import huggingface_hub

    try:
        return getattr(huggingface_hub, function)(*args, **options)
    except Exception as error:  # its errors share no base class
        message = f"{name} is not a local path, and the hub did not serve it: {first_line(error)}"
        raise FileNotFoundError(message) from error


def locate(name: str | Path, check: Callable[[Path], object] | None = None) -> Path:
    """A local path, or the download of `owner/repository` or `owner/repository/file`.

    `check` sees a repository's small files first, and may raise before its weights are fetched.
    """
    path = Path(name).expanduser()
    if path.exists():
        return path
    match = _HUB_NAME.fullmatch(str(name))
    if not match or match[1].endswith(SUFFIXES) or Path(path.parts[0]).exists():
        raise FileNotFoundError(f"{name} does not exist")
    repository, file = match.groups()
    if file:
        return Path(_ask_hub(name, "hf_hub_download", repository, file))
    small = ["*.json", "*.model", "*.txt", "*.jinja"]
    folder = Path(_ask_hub(name, "snapshot_download", repository, allow_patterns=small))
    if check is not None:
        check(folder)
    for weights in ("model*.safetensors", "pytorch_model*.bin"):  # one copy is enough
        _ask_hub(name, "snapshot_download", repository, allow_patterns=weights)
        if any(folder.glob(weights)):
            return folder
    files = [f for f in _ask_hub(name, "list_repo_files", repository) if f.endswith(SUFFIXES)]
    raise ValueError(f"name one file, as {name}/FILE, from: {', '.join(files) or 'no weights'}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # from bytes, any BOM is understood
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value


def read_config(path: Path) -> dict[str, Any]:
    """The config.json that belongs to a folder, or to a weights file in such a folder."""
    if path.is_file() and path.name not in _FOLDER_FILES:
        return {}
    config = (path if path.is_dir() else path.parent) / "config.json"
    return read_json(config) if config.exists() else {}


def read_metadata(path: Path) -> dict[str, str]:
    if path.suffix != ".safetensors":
        return {}
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    for name in _FOLDER_FILES:
        if (path / name).exists():
            return [path / name]
        if (index := path / f"{name}.index.json").exists():
            shards = read_json(index).get("weight_map", {}).values()
            return [path / Path(shard).name for shard in sorted(set(shards))]
    raise ValueError(f"{path} holds neither {' nor '.join(_FOLDER_FILES)}; name the weights file")


def read_file(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # LlamaGen saves its flags
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} is not a checkpoint, or is one that would run code") from error
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # a damaged file can fail anywhere in the readers
        raise ValueError(f"{path} is truncated or not a checkpoint: {first_line(error)}") from error


def read_weights(path: Path) -> dict[str, Tensor]:
    weights = {}
    for file in weight_files(path):
        state = read_file(file)
        for wrapper in ("model", "module", "state_dict"):
            if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
                state = state[wrapper]
        if not isinstance(state, Mapping):
            raise ValueError(f"{file} holds no named weights")
        for key, value in state.items():
            if isinstance(value, Tensor):
                weights[re.sub(r"^(module\.|_orig_mod\.)+", "", str(key))] = value
    return weights


def assign(
    module: nn.Module, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
) -> None:
    """Gives a module built on the meta device exactly these weights, frozen."""
    wanted = module.state_dict()
    for key in sorted(wanted.keys() | weights.keys()):
        found, needed = (list(d[key].shape) if key in d else "absent" for d in (weights, wanted))
        if found != needed:
            raise ValueError(f"its {key} is {found} and should be {needed}")
    # A copy, so that nothing stays mapped to a file that may change.
    placed = {key: value.to(device, dtype, copy=True) for key, value in weights.items()}
    module.load_state_dict(placed, assign=True)
    module.eval().requires_grad_(False)
