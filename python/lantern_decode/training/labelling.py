"""The label or caption of each image in a folder."""

from pathlib import Path

from ..io import images, prompts
from ..models.base import ImageModel


def _listed(folder: Path, table: Path, labelled: bool) -> dict[Path, int | str]:
    found = {}
    for number, record in enumerate(prompts.read_records(table, ["file_name"]), 1):
        if isinstance(record, dict) and not any(str(value).strip() for value in record.values()):
            continue
        try:
            found[folder / record["file_name"].strip()] = prompts.as_prompt(record, labelled)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise ValueError(
                f"entry {number} of {table} needs a file_name and a text or label"
            ) from None
    return found


def _by_subfolder(folder: Path, paths: list[Path]) -> dict[Path, int | str]:
    """Numbered folders give their numbers. Named ones count in sorted order, as in ImageNet."""
    classes = {path: path.relative_to(folder).parts[0] for path in paths if path.parent != folder}
    names = sorted(set(classes.values()))
    numbered = all(name.isdecimal() for name in names)
    labels = {name: int(name) if numbered else place for place, name in enumerate(names)}
    return {path: labels[name] for path, name in classes.items()}


def label_images(folder: Path, model: ImageModel) -> list[tuple[Path, int | str]]:
    paths, labelled = images.find(folder), bool(model.labels)
    tables = [folder / f"metadata.{kind}" for kind in ("jsonl", "csv", "tsv")]
    if table := next((table for table in tables if table.exists()), None):
        found = _listed(folder, table, labelled)
        paths = sorted({*paths, *found})  # a listed file that is absent is named when it is read
    else:
        found = _by_subfolder(folder, paths) if labelled else {}
        for path in paths:
            if path not in found and (beside := path.with_suffix(".txt")).exists():
                found[path] = prompts.as_prompt(prompts.read_text(beside), labelled)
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
