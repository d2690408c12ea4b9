"""A checkpoint's text tokenizer."""

from pathlib import Path
from typing import Any

from ..errors import BadValue
from ..extras import pretrained

_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")


def load_tokenizer(folder: Path, name: str, remedy: str = "") -> Any:
    if not any((folder / file).exists() for file in _FILES):
        raise BadValue(
            f"{name} has no tokenizer files (tokenizer.json and tokenizer_config.json); copy them "
            f"from the model that it was tuned from{remedy}"
        )
    with pretrained(f"the tokenizer of {name}") as transformers:
        # AutoTokenizer may pick a class that replaces the file's own rules for spaces.
        if (folder / "tokenizer.json").exists():
            return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
