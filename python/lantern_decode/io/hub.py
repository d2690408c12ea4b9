"""Finding a checkpoint by its path or its name on the Hugging Face hub."""

import glob
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
FOLDER_FILES = ("model.safetensors", "pytorch_model.bin")  # the weights that config.json describes
_SMALL = ("*.json", "*.model", "*.txt", "*.jinja")  # configs and tokenizers
_PART = re.compile(r"config\.json|.+\.index\.json|.+-\d+-of-\d+\.\w+")  # means its whole folder
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?")


def one_line(error: object) -> str:
    """A whole message, for libraries that give the reason after the first line."""
    text = re.sub(r"\((Request ID|Amz CF ID): [^)]*\)", "", str(error))
    return " ".join(text.split()) or type(error).__name__


def _ask(name: str | Path, function: str, *args: str, **options: Any) -> Any:
    import huggingface_hub

    def worth_printing(record: logging.LogRecord) -> bool:  # we look for files that may be absent
        return not record.getMessage().startswith("No files matched")

    logger = logging.getLogger("huggingface_hub._snapshot_download")
    logger.addFilter(worth_printing)
    try:
        return getattr(huggingface_hub, function)(*args, **options)
    except Exception as error:  # its errors share no base class
        reason, cause = one_line(error), error.__cause__
        if hasattr(cause, "server_message") and cause and one_line(cause) not in reason:
            reason = one_line(cause)  # a 403 or a 429 comes wrapped in "check your connection"
        message = f"{name} is not a local path, and the hub did not serve it: {reason}"
        raise FileNotFoundError(message) from error
    finally:
        logger.removeFilter(worth_printing)


def _snapshot(path: Path) -> Path:
    """For a repository's folder in the hub's cache, the folder that holds its files."""
    snapshots, main = path / "snapshots", path / "refs/main"
    if not snapshots.is_dir() or (path / "config.json").exists():
        return path
    if main.is_file():
        return snapshots / Path(main.read_text().strip()).name
    found = [folder for folder in snapshots.iterdir() if folder.is_dir()]
    return found[0] if len(found) == 1 else path


def _parse(name: str | Path) -> Path | tuple[str, str]:
    """A local path, or else a repository and the path within it."""
    path = Path(name).expanduser()
    if path.exists():
        return path.parent if _PART.fullmatch(path.name) else _snapshot(path)
    match = _HUB_NAME.fullmatch(str(name).rstrip("/"))
    if not match or match[1].endswith(SUFFIXES) or Path(path.parts[0]).exists():
        raise FileNotFoundError(f"{name} does not exist")
    folder, _, file = (match[2] or "").rpartition("/")
    return match[1], folder if _PART.fullmatch(file) else match[2] or ""


def _fetch(name: str | Path, repository: str, folder: str, *patterns: str) -> Path:
    within = [f"{glob.escape(folder)}/{pattern}".lstrip("/") for pattern in patterns]
    return Path(_ask(name, "snapshot_download", repository, allow_patterns=within)) / folder


def locate_tokenizer(name: str | Path) -> Path:
    """The folder of a tokenizer's files. No weights are fetched."""
    found = _parse(name)
    if isinstance(found, Path):
        return found if found.is_dir() else found.parent
    return _fetch(name, *found, *_SMALL)


def locate(name: str | Path, check: Callable[[Path], object] | None = None) -> Path:
    """A local path, or the download of `owner/repository`, or of a folder or file in it.

    `check` sees a folder's small files first, and may raise before its weights are fetched.
    """
    found = _parse(name)
    if isinstance(found, Path):
        return found
    repository, inner = found
    folder, _, file = inner.rpartition("/")
    if not re.search(r"\.[a-z]+$", file):
        return _fetch_folder(name, repository, inner, check)
    try:
        patterns = _SMALL if file in FOLDER_FILES else ["config.json"]
        beside = _fetch(name, repository, folder, *patterns)
    except FileNotFoundError:
        pass  # offline, the file may still be in the cache; if not, asking for it gives the reason
    else:
        if check is not None and file in FOLDER_FILES:
            check(beside)
    return Path(_ask(name, "hf_hub_download", repository, inner))


def _fetch_folder(
    name: str | Path, repository: str, inner: str, check: Callable[[Path], object] | None
) -> Path:
    folder = _fetch(name, repository, inner, *_SMALL)
    if check is not None:
        check(folder)
    for weights in ("model*.safetensors", "pytorch_model*.bin"):  # one copy is enough
        _fetch(name, repository, inner, weights)
        if any(folder.glob(weights)):
            return folder
    files = [f for f in _ask(name, "list_repo_files", repository) if f.endswith(SUFFIXES)]
    choices = ", ".join(files) or "no weights"
    raise ValueError(f"name one file, as {repository}/FILE, from: {choices}")
