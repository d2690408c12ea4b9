"""The label or caption of each image in a folder."""

import logging
import re
import warnings
from pathlib import Path

from ..errors import BadValue
from ..io import images, prompts
from ..io.columns import LABELS, fold
from ..io.records import read_records
from ..io.text import read_text
from ..models.base import ImageModel

_log = logging.getLogger(__name__)

_TABLES = (".jsonl", ".csv", ".tsv", ".json", ".parquet", ".xlsx")
_SPLIT = re.compile(r"(train(ing)?|val(id|idation)?|test(ing)?|dev|eval)[\W_]*(set)?\d*", re.I)
_REMEDY = "give each class one folder, named by its number, or list the images in metadata.csv"

Labels = dict[Path, int | str]


def _listed(tables: list[Path], labelled: bool, column: str | None, encoding: str | None) -> Labels:
    """A table names its images from the folder that it is in."""
    found: Labels = {}
    for table in tables:
        for number, record in enumerate(read_records(table, ["filename"], encoding), 1):
            where = f"entry {number} of {table}"
            fields = record if isinstance(record, dict) else {}
            name = next((value for key, value in fields.items() if fold(key) == "filename"), None)
            if not isinstance(name, str) or not name.strip():
                raise BadValue(f"{where} has no file_name")
            try:
                entry = prompts.to_entry(fields, labelled, column, settings=False)
            except BadValue as error:
                raise BadValue(f"{where} {error}") from None
            path = table.parent / name.strip().replace("\\", "/")
            if found.get(path, entry.prompt) != entry.prompt:
                if labelled:
                    raise BadValue(f"{where} gives {path.name} a second label")
                message = f"{table}: an image with several captions takes the last"
                warnings.warn(message, stacklevel=2)
            found[path] = entry.prompt
    return found


def _beside(paths: list[Path], labelled: bool, encoding: str | None) -> Labels:
    """From the .txt file of each image's name. A model of classes passes over captions."""
    found = {}
    for path in paths:
        for text in filter(Path.exists, map(path.with_suffix, (".TXT", ".txt"))):
            value = prompts.clean(read_text(text, encoding), int if labelled else str)
            if isinstance(value, int) or not labelled:
                found[path] = value
    return found


def _refuse_other_labels(others: list[Path], paths: list[Path]) -> None:
    """A file that is not read may hold labels that the folders' names would overrule."""
    names = {path.name for path in paths}
    stems = {path.stem for path in paths}
    for other in others:
        suffix = other.suffix.lower()
        if suffix not in (*_TABLES, ".txt", ".cls"):
            continue
        with other.open(encoding="utf-8", errors="replace") as file:
            text = file.read(2**16)
        if suffix == ".txt":  # only lines of a name and a number, since others list boxes
            text = "\n".join(re.findall(r"(?m)^(\S+)[ \t]\d+$", text))
        words = re.split(r'[\t\r\n,;|"/\\]', text)
        has_labels = suffix == ".cls" or any(fold(word) in LABELS for word in words)
        if not names.isdisjoint(words) or (has_labels and stems & {other.stem, *words}):
            raise BadValue(
                f"{other} or the folders could give the images' labels; put them in metadata.csv, "
                "with the columns file_name and label, or move that file away"
            )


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
        raise BadValue(f"in {folder}, either part of {example} could be the class; {_REMEDY}")
    return level


def _number_classes(folder: Path, names: list[str], labels: int) -> dict[str, int]:
    """Numbered folders give their numbers. A full set of named ones counts in sorted order."""
    if all(map(str.isdecimal, names)):
        return {name: int(name) for name in names}
    carried = [int(found[0]) for name in names if (found := re.search(r"\d+", name))]
    # In 3_cat, 7_dog the numbers may be the labels. In class_1, class_2, ... they only count.
    may_be_labels = len(carried) == len(names) and carried != list(range(1, labels + 1))
    for place, name in enumerate(names):
        if name.isdecimal() or (may_be_labels and place != carried[place] < labels):
            raise BadValue(
                f"the folders in {folder} are not all numbers, and in sorted order {name} would "
                f"be class {place} of {', '.join(names[:5])}; {_REMEDY}"
            )
    # In 0_cat, 1_dog and in class0, class1 the names agree with their order. In batch0 they do not.
    stated = all(re.match(rf"(?i)(class|label)?[\W_]*0*{n}(?!\d)", x) for n, x in enumerate(names))
    if not stated and (doubt := _doubt_of_sorted_order(names, labels)):
        raise BadValue(f"the names of the folders in {folder} give no labels: {doubt}; {_REMEDY}")
    return {name: place for place, name in enumerate(names)}


def _doubt_of_sorted_order(names: list[str], labels: int) -> str | None:
    if len(names) != labels:
        return f"it has {len(names)} named classes and the model has {labels}"
    if labels == 1000 and not all(re.match(r"n\d{8}", name) for name in names):
        return "ImageNet's classes count in the order of their ids, such as n01440764"
    if labels == 10 and all(word in fold("".join(names)) for word in ("bag", "coat", "sandal")):
        return "Fashion-MNIST's classes, which are the demo model's, are not in sorted order"
    return None


def _by_subfolder(folder: Path, paths: list[Path], labels: int) -> Labels:
    places = {path: path.relative_to(folder).parent.parts for path in paths}
    level = _class_level(folder, set(places.values()), labels)
    classes = {path: place[level] for path, place in places.items() if len(place) > level}
    numbers = _number_classes(folder, sorted(set(classes.values())), labels)
    if shown := [f"{name} is {label}" for name, label in numbers.items()]:
        shown = shown if len(shown) <= 20 else [*shown[:10], "...", *shown[-3:]]
        _log.info("labels from folders: %s", ", ".join(shown))
    return {path: numbers[name] for path, name in classes.items()}


def label_images(
    folder: Path,
    model: ImageModel,
    encoding: str | None = None,
    *,
    column: str | None = None,
) -> list[tuple[Path, int | str]]:
    """From tables named metadata, or else from a .txt beside each image, or else from folders."""
    paths = images.find(folder)
    labelled = bool(model.labels)
    everything = images.walk(folder)
    tables = [path for path in everything if path.suffix.lower() in _TABLES]
    if metadata := [table for table in tables if table.stem.lower() == "metadata"]:
        found = _listed(metadata, labelled, column, encoding)
        paths = sorted({*paths, *found})  # a listed file that is absent is named when it is read
    elif column:
        raise BadValue(f"--column names a column of metadata.csv, and {folder} has no such table")
    else:
        found = _beside(paths, labelled, encoding)
        if labelled and len(found) < len(paths):  # otherwise the folders may be mere batches
            _refuse_other_labels(everything, paths)
            for path, label in _by_subfolder(folder, paths, model.labels).items():
                if found.setdefault(path, label) != label:
                    raise BadValue(f"{path} is {found[path]} by its .txt and {label} by its folder")
    for path in paths:
        if path not in found:
            ways = "a subfolder for each class" if labelled else "a .txt file beside each image"
            raise BadValue(
                f"{path} has no {'label' if labelled else 'caption'}; use {ways}, or metadata.csv"
            )
        try:
            model.check(found[path])
        except ValueError as error:
            raise BadValue(f"{path}: {error}") from None
    return [(path, found[path]) for path in paths]
