"""The name "demo", which means the built-in model unless a path of that name holds a model."""

from pathlib import Path

from .. import demo
from ..io.hub import FOLDER_FILES


def is_demo(name: str | Path) -> bool:
    if str(name) != "demo":
        return False
    path = Path(name)  # often a folder of images, from `--out demo`
    markers = [*FOLDER_FILES, *(f"{file}.index.json" for file in FOLDER_FILES), "snapshots"]
    return not path.is_file() and not any((path / marker).exists() for marker in markers)


def model_files(name: str | Path, vq: str | Path | None) -> tuple[str | Path, str | Path | None]:
    """The model and the VQGAN that these names stand for."""
    if vq is not None and is_demo(vq):
        vq = demo.VQ
    return (demo.MODEL, vq or demo.VQ) if is_demo(name) else (name, vq)


def drafter_folder(name: str | Path) -> str | Path:
    return demo.DRAFTER if is_demo(name) else name
