"""Finding a checkpoint by its path or its name on the Hugging Face hub."""

import glob
import logging
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import BadValue

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
FOLDER_FILES = ("model.safetensors", "pytorch_model.bin")  # the weights that config.json describes
_SMALL = ("*.json", "*.model", "*.txt", "*.jinja")  # configs and tokenizers
_PART = re.compile(r"config\.json|.+\.index\.json|.+-\d+-of-\d+\.\w+")  # means its whole folder
_HUB_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/pr/\d+|\w[\w.-]*))?"
    r"(?:/(?P<inner>.+))?"
)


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
        reason = one_line(error)
        cause = error.__cause__
        if hasattr(cause, "server_message") and cause and one_line(cause) not in reason:
            reason = one_line(cause)  # a 403 or a 429 comes wrapped in "check your connection"
        message = f"{name} is not a local path, and the hub did not serve it: {reason}"
        raise FileNotFoundError(message) from error
    finally:
        logger.removeFilter(worth_printing)


class _Remote(NamedTuple):
    """A folder or a file on the hub."""

    name: str  # as the user wrote it
    repository: str
    revision: str | None
    folder: str
    file: str  # empty for the whole folder

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.file}".lstrip("/")

    def ask(self, function: str, *args: str, **options: Any) -> Any:
        return _ask(self.name, function, self.repository, *args, revision=self.revision, **options)

    def fetch(self, *patterns: str) -> Path:
        """Downloads the matching files of its folder, and returns the local folder."""
        within = [f"{glob.escape(self.folder)}/{pattern}".lstrip("/") for pattern in patterns]
        return Path(self.ask("snapshot_download", allow_patterns=within)) / self.folder


def _snapshot(path: Path) -> Path:
    """For a repository's folder in the hub's cache, the folder that holds its files."""
    snapshots = path / "snapshots"
    main = path / "refs/main"
    if not snapshots.is_dir() or (path / "config.json").exists():
        return path
    if main.is_file():
        return snapshots / Path(main.read_text().strip()).name
    found = [folder for folder in snapshots.iterdir() if folder.is_dir()]
    return found[0] if len(found) == 1 else path


def _parse(name: str | Path) -> Path | _Remote:
    path = Path(os.path.expanduser(name))
    if path.exists():
        return path.parent if _PART.fullmatch(path.name) else _snapshot(path)
    match = _HUB_NAME.fullmatch(str(name).rstrip("/"))
    if not match or match["repository"].endswith(SUFFIXES) or Path(path.parts[0]).exists():
        raise FileNotFoundError(f"{name} does not exist")
    inner = match["inner"] or ""
    folder, _, file = inner.rpartition("/")
    if _PART.fullmatch(file):
        file = ""
    elif not re.search(r"\.[a-z]+$", file):
        folder = inner
        file = ""
    return _Remote(str(name), match["repository"], match["revision"], folder, file)


def check_exists(name: str | Path) -> None:
    """Raises FileNotFoundError as `locate` would, and downloads no weights."""
    found = _parse(name)
    if isinstance(found, Path):
        return
    if not found.file:
        found.fetch("config.json")
    elif not isinstance(found.ask("try_to_load_from_cache", found.path), str):
        _ask(name, "get_hf_file_metadata", found.ask("hf_hub_url", found.path))


def locate_small_files(name: str | Path) -> Path:
    """What `locate` will return. Its config and tokenizer are there, but maybe not its weights."""
    found = _parse(name)
    if isinstance(found, Path):
        return found
    if not found.file:
        return found.fetch(*_SMALL)
    patterns = _SMALL if found.file in FOLDER_FILES else ["config.json"]
    try:
        return found.fetch(*patterns) / found.file
    except (
        FileNotFoundError
    ):  # offline, the file may be in the cache; if not, this gives the reason
        return Path(found.ask("hf_hub_download", found.path))


def locate(name: str | Path) -> Path:
    """A local path, or the download of `owner/repository[@revision]` or a folder or file in it."""
    found = _parse(name)
    if isinstance(found, Path):
        return found
    folder = locate_small_files(name)
    if found.file:
        return Path(found.ask("hf_hub_download", found.path))
    for weights in ("model*.safetensors", "pytorch_model*.bin"):  # one copy is enough
        found.fetch(weights)
        if any(folder.glob(weights)):
            return folder
    files = [file for file in found.ask("list_repo_files") if file.endswith(SUFFIXES)]
    choices = ", ".join(files) or "no weights"
    raise BadValue(f"name one file, as {found.repository}/FILE, from: {choices}")
