"""Where a run's images go: in one flat folder, or as a benchmark's evaluator reads them."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from ..errors import BadValue
from ..io import files, images, runs
from ..io.prompts import Entry
from .run_folder import Settings

_NUMBER = "[0-9]" * 5


def is_saved(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return image.convert("RGB")
    except (OSError, SyntaxError) as error:
        raise BadValue(f"{path} is damaged; delete it, and run this again to redraw it") from error


class Flat:
    """00000.png and so on. Of P prompts, image i is sample i // P of prompt i % P."""

    outputs: tuple[str, ...] = (f"{_NUMBER}*.png",)  # patterns for what it writes
    per_prompt = 1  # the usual number

    def __init__(self, folder: Path, entries: Sequence[Entry], per_prompt: int) -> None:
        self.folder = folder
        self.entries = entries
        self.per_prompt = per_prompt

    def settings(self) -> Settings:
        return {"layout": None}

    def file(self, index: int) -> str:
        return f"{index:05}.png"

    def save(self, index: int, image: Image.Image) -> None:
        path = self.folder / self.file(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        images.save(image, path)

    def restore(self) -> None:
        """Writes again any missing file that is made from the images or the prompts."""

    def gathered(self) -> list[Path]:
        """The files that hold several images, and so are outdated by more samples."""
        return []


class GenEval(Flat):
    """00000/metadata.jsonl holds a prompt's whole line, beside 00000/samples/0000.png and so on."""

    outputs = (f"{_NUMBER}*/metadata.jsonl", f"{_NUMBER}*/samples/*.png")
    per_prompt = 4

    def __init__(self, folder: Path, entries: Sequence[Entry], per_prompt: int) -> None:
        super().__init__(folder, entries, per_prompt)
        self.lines = []
        for number, entry in enumerate(entries, 1):
            if "tag" not in (entry.record or {}):
                raise BadValue(
                    f"GenEval's evaluator reads each prompt's tag, and prompt {number} has none; "
                    "give --prompts GenEval's evaluation_metadata.jsonl"
                )
            record = dict(entry.record or {})
            record.setdefault("prompt", entry.prompt)
            self.lines.append(json.dumps(record) + "\n")

    def settings(self) -> Settings:
        return {"layout": "geneval", "metadata": runs.digest(self.lines)}

    def file(self, index: int) -> str:
        sample, prompt = divmod(index, len(self.entries))
        return f"{prompt:05}/samples/{sample:04}.png"

    def _describe(self, prompt: int) -> None:
        path = self.folder / f"{prompt:05}/metadata.jsonl"
        if path.parent.exists() and not is_saved(path):
            files.write_text(path, self.lines[prompt])

    def save(self, index: int, image: Image.Image) -> None:
        super().save(index, image)
        self._describe(index % len(self.entries))

    def restore(self) -> None:
        for prompt in range(len(self.entries)):
            self._describe(prompt)


class Dpg(Flat):
    """NAME.png holds a prompt's images, two to a row. The images themselves are in samples/."""

    outputs = ("*.png", "samples/*.png")
    per_prompt = 4

    def __init__(self, folder: Path, entries: Sequence[Entry], per_prompt: int) -> None:
        if per_prompt > 4:
            raise BadValue(f"DPG-Bench's evaluator reads up to 4 images a prompt, not {per_prompt}")
        by_name: dict[str, Entry] = {}
        for number, entry in enumerate(entries, 1):
            name = str(entry.source_id)
            if entry.source_id is None:
                raise BadValue(
                    f"DPG-Bench's evaluator knows a prompt by its name, and prompt {number} has "
                    "none; give --prompts DPG-Bench's prompts folder, or a table with ids"
                )
            # The evaluator takes a name up to its first dot.
            if not re.fullmatch(r"\w[\w +=-]{0,59}", name):
                raise BadValue(
                    f"prompt {number} is named {name[:60]!r}, which cannot be an image's name; "
                    "use up to 60 letters, digits, spaces, - and _"
                )
            # Its table repeats a prompt for each question. Some disks ignore letter case.
            first = by_name.setdefault(name.casefold(), entry)
            if (first.prompt, str(first.source_id)) != (entry.prompt, name):
                raise BadValue(f"two different prompts are named {name!r}")
        super().__init__(folder, list(by_name.values()), per_prompt)

    def settings(self) -> Settings:
        return {"layout": "dpg", "names": runs.digest([str(e.source_id) for e in self.entries])}

    def file(self, index: int) -> str:
        return f"samples/{index:05}.png"

    def _grid(self, prompt: int) -> Path:
        return self.folder / f"{self.entries[prompt].source_id}.png"

    def _compose(self, prompt: int) -> None:
        """Each process saves before it looks, so whichever saves last sees every sample."""
        indices = (prompt + sample * len(self.entries) for sample in range(self.per_prompt))
        paths = [self.folder / self.file(index) for index in indices]
        if not all(map(is_saved, paths)):
            return
        samples = [read_image(path) for path in paths]
        side = samples[0].width
        grid = Image.new("RGB", (side * min(2, len(samples)), side * ((len(samples) + 1) // 2)))
        for place, sample in enumerate(samples):
            grid.paste(sample, (place % 2 * side, place // 2 * side))
        images.save(grid, self._grid(prompt))

    def save(self, index: int, image: Image.Image) -> None:
        super().save(index, image)
        self._compose(index % len(self.entries))

    def restore(self) -> None:
        for prompt in range(len(self.entries)):
            if not is_saved(self._grid(prompt)):
                self._compose(prompt)

    def gathered(self) -> list[Path]:
        return [self._grid(prompt) for prompt in range(len(self.entries))]


LAYOUTS: dict[str | None, type[Flat]] = {None: Flat, "geneval": GenEval, "dpg": Dpg}
