"""The label or caption of each image in a folder."""

import re
import sys
import warnings
from pathlib import Path

from ..io import images, prompts
from ..io.records import read_records
from ..io.text import read_text
from ..models.base import ImageModel

_SPLIT = re.compile(r"(train(ing)?|val(id|idation)?|test(ing)?|dev|eval)[\W_]*(set)?\d*", re.I)
_REMEDY = "give each class one folder, named by its number, or list the images in metadata.csv"


def _listed(
    folder: Path, table: Path, labelled: bool, encoding: str | None
) -> dict[Path, int | str]:
    found: dict[Path, int | str] = {}
    for number, record in enumerate(read_records(table, ["file_name"], encoding), 1):
        if prompts.is_blank(record):
            continue
        try:
            path = folder / record["file_name"].strip().replace("\\", "/")
            prompt = prompts.as_prompt(record, labelled)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise ValueError(
                f"entry {number} of {table} needs a file_name and a text or label"
            ) from None
        if found.setdefault(path, prompt) != prompt:
            if labelled:
                raise ValueError(f"entry {number} of {table} gives {path.name} a second label")
            warnings.warn(f"{table}: an image with several captions takes the last", stacklevel=2)
            found[path] = prompt
    return found


def _class_level(folder: Path, places: set[tuple[str, ...]], labels: int, level: int = 0) -> int:
    """The depth of the folders that name classes: 1 in train/3, and 0 in dogs/outdoors."""
    names = {place[level] for place in places if len(place) > level}
    pairs = {place[level : level + 2] for place in places if len(place) > level + 1}
    below = [name for _, name in pairs]
    numbered = bool(names) and all(map(str.isdecimal, names))
    numbered_below = bool(below) and all(map(str.isdecimal, below))
    if numbered_below and numbered and min(map(int, below)) >= labels:
        numbered_below = False  # they cannot be labels, as in 3/2024
    splits = set(filter(_SPLIT.fullmatch, names))
    many = len(names) > 2 or len(names) == labels
    if len(splits) == 1 and many and splits.isdisjoint(name for name, _ in pairs):
        splits.clear()  # a class among others, as in bus, car, train
    if splits or (len(names) == 1 and below and not numbered):
        return _class_level(folder, places, labels, level + 1)
    # ImageNet's small copies keep each class's files in one folder, such as n01443537/images.
    shared_below = 1 < len(set(below)) < len(below)
    one_for_each_class = len(names) == labels != len(set(below))
    if numbered_below or (shared_below and not numbered and not one_for_each_class):
        example = Path(*min(pairs))
        raise ValueError(f"in {folder}, either part of {example} could be the class; {_REMEDY}")
    return level


def _number_classes(folder: Path, names: list[str], labels: int) -> dict[str, int]:
    """Numbered folders give their numbers. Named ones count in sorted order, as in ImageNet."""
    if all(map(str.isdecimal, names)):
        return {name: int(name) for name in names}
    carried = [int(found[0]) for name in names if (found := re.search(r"\d+", name))]
    # In 3_cat, 7_dog the numbers may be the labels. In class_1, class_2, ... they only count.
    may_be_labels = len(carried) == len(names) and carried != list(range(1, labels + 1))
    for place, name in enumerate(names):
        if name.isdecimal() or (may_be_labels and place != carried[place] < labels):
            raise ValueError(
                f"the folders in {folder} are not all numbers, and in sorted order {name} would "
                f"be class {place} of {', '.join(names[:5])}; {_REMEDY}"
            )
    if 0 < len(names) != labels:
        warnings.warn(
            f"{folder} has {len(names)} named classes and the model has {labels}, so sorted order "
            f"may not give the model's labels; if it does not, {_REMEDY}",
            stacklevel=2,
        )
    return {name: place for place, name in enumerate(names)}


def _by_subfolder(folder: Path, paths: list[Path], labels: int) -> dict[Path, int | str]:
    places = {path: path.relative_to(folder).parent.parts for path in paths}
    level = _class_level(folder, set(places.values()), labels)
    classes = {path: place[level] for path, place in places.items() if len(place) > level}
    numbers = _number_classes(folder, sorted(set(classes.values())), labels)
    if shown := [f"{name} is {label}" for name, label in numbers.items()]:
        shown = shown if len(shown) <= 20 else [*shown[:10], "...", *shown[-3:]]
        print(f"labels from folders: {', '.join(shown)}", file=sys.stderr)
    return {path: numbers[name] for path, name in classes.items()}


def _by_top_folder(folder: Path, paths: list[Path]) -> dict[Path, int | str]:
    classes = {path: path.relative_to(folder).parts[0] for path in paths if path.parent != folder}
    names = sorted(set(classes.values()))
    numbered = all(map(str.isdecimal, names))
    numbers = {name: int(name) if numbered else place for place, name in enumerate(names)}
    return {path: numbers[name] for path, name in classes.items()}


def label_images(
    folder: Path, model: ImageModel, encoding: str | None = None, *, format1: bool = False
) -> list[tuple[Path, int | str]]:
    """With `format1`, each top-level folder is a class, as in run folders of that format."""
    paths, labelled = images.find(folder), bool(model.labels)
    tables = [folder / f"metadata.{kind}" for kind in ("jsonl", "csv", "tsv")]
    if table := next((table for table in tables if table.exists()), None):
        found = _listed(folder, table, labelled, encoding)
        paths = sorted({*paths, *found})  # a listed file that is absent is named when it is read
    else:
        found = {
            path: prompts.as_prompt(read_text(beside, encoding), labelled)
            for path in paths
            if (beside := path.with_suffix(".txt")).exists()
        }
        if labelled and format1:
            found |= _by_top_folder(folder, paths)
        # Where each image states its label, the folders may be mere batches.
        elif labelled and not all(isinstance(found.get(path), int) for path in paths):
            found |= _by_subfolder(folder, paths, model.labels)
    for path in paths:
        if path not in found:
            ways = "a subfolder for each class" if labelled else "a .txt file beside each image"
            raise ValueError(
                f"{path} has no {'label' if labelled else 'caption'}; use {ways}, or metadata.csv"
            )
        try:
            model.check(found[path])
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return [(path, found[path]) for path in paths]
