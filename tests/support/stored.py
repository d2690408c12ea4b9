"""Reads and compares the frozen run folders of tests/data."""

import json
from pathlib import Path

from PIL import Image, ImageChops
from safetensors.torch import load_file

DATA = Path(__file__).parents[1] / "data"


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def grey_levels_apart(first, second):
    with Image.open(first) as a, Image.open(second) as b:
        assert a.size == b.size
        return max(high for _, high in ImageChops.difference(a, b).getextrema())


def tokens_by_method(folder):
    found = {}
    for path in Path(folder, "rows").glob("*.json"):
        method = json.loads(path.read_text())["method"]
        tokens = load_file(path.with_suffix(".safetensors"))["tokens"]
        found.setdefault((method["draft"], method["rule"]), []).append(tokens.tolist())
    return found
