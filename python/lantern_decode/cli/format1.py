"""Translates run folders of format 1 into today's settings, so that they resume.

Format 1 knew weights by a weaker fingerprint. Where that matches what is loaded now, today's
takes its place. Where it does not, it stays, and the run is refused as a different one.
"""

import itertools
import warnings
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..evaluation import rows
from ..io import checkpoints, files, runs
from ..io.runs import Settings
from ..models.base import ImageModel
from . import identity
from .methods import Method, Methods, parse_tree


def _bits(weights: Iterable[Tensor]) -> int:
    parts = (part for weight in weights for part in weight.detach().flatten().split(2**24))
    return sum(int(part.bfloat16().view(torch.int16).sum()) for part in parts)


def _drafter(methods: Methods) -> str:
    return runs.digest(_bits(methods.drafter.parameters() if methods.drafter else ()))


def _model(old: Settings, new: Settings, model: ImageModel) -> Settings:
    """`new`, with the model and the sampling that `old` recorded."""
    whole, vq = _bits(model.parameters()), _bits(model.vq.parameters() if model.vq else ())
    found = new | {key: old[key] for key in ("family", "grid", "heads", "seed")}
    found["negative_prompt"] = None  # there was no such flag
    if old["model"] not in (runs.digest(whole), runs.digest(whole - vq)):
        found["model"] = old["model"]
    there, here = old["text_encoder"], identity.text_encoder(model)
    if there and Path(there).resolve() != Path(here or "").resolve():
        found["text_encoder"] = there
    if "dtype" in old:
        found["dtype"] = old["dtype"].removeprefix("torch.")
    return found | (identity.of_sampling(old, model) if "cfg_scale" in old else {})


def _accepted(folder: Path, found: Settings, new: Settings, assumed: str | None) -> Settings:
    runs.check_same(folder, found, new)
    if assumed:
        warnings.warn(f"this folder's older format did not record {assumed}", stacklevel=2)
    return found


def generate(old: Settings, new: Settings, methods: Methods, folder: Path) -> Settings:
    method = Method.from_settings(old)
    if method.drafter == _drafter(methods):
        method = method._replace(drafter=methods.fingerprint)
    found = _model(old, new, methods.model) | method.effective()._asdict()
    found["prompts"] = old["prompts"]
    return _accepted(folder, found, new, f"the dtype; it was taken to be {new['dtype']}")


def train_drafter(
    old: Settings, new: Settings, model: ImageModel, folder: Path, listed: Sequence[object]
) -> Settings:
    """`listed` is the prompts as they were given, or each image's name and label."""
    recipe = ("samples", "epochs", "batch_size", "lr", "warmup", "noise", "processes")
    found = _model(old, new, model) | {key: old.get(key) for key in recipe}
    source = "images" if "images" in old else "prompts"
    if old[source] != runs.digest(listed):
        found[source] = old[source]
    also = ", or what the images hold" if "images" in old else ""
    return _accepted(folder, found, new, f"the dtype{also}; no change was assumed")


def _shapes(old: Settings, methods: Methods, trees: Sequence[object]) -> Method:
    """Format 1 kept one digest of the drafter, tree and window, so they are searched for."""
    drafters = {runs.digest(0): None, _drafter(methods): methods.fingerprint}
    for drafter, tree, window in itertools.product(drafters, [None, *trees], range(1, 256)):
        if runs.digest([drafter, tree, window]) == old["drafter"]:
            shapes = {"drafter": drafters[drafter], "tree": tree, "window": window}
            return Method.from_settings(shapes)
    raise ValueError(
        "this sweep is in an older format, and began with another --drafter or --tree; give "
        "those once to upgrade it, and others will add rows from then on"
    )


def sweep(
    old: Settings,
    new: Settings,
    methods: Methods,
    args: Namespace,
    references: Sequence[Path],
    keys: dict[str, str],
) -> Settings:
    """Also rewrites the rows. They have no tokens, and keep their figures for the same metrics."""
    found = _model(old, new, methods.model)
    found |= {key: old[key] for key in ("count", "batch_size", "device", "prompts")}
    names = [str(path.relative_to(args.reference)) for path in references] or None
    if old["reference"] != runs.digest(names):
        found["reference"] = old["reference"]
    assumed = "what the reference images hold; no change was assumed" if names else None
    _accepted(args.out, found, new, assumed)
    shapes = _shapes(old, methods, [parse_tree(given) for given in args.tree or []])
    # Its Inception features came from images that were resized in another way than FID's.
    same = (old["features"], old["feature_size"]) == (args.features, args.feature_size)
    kept = {
        "distance": same and args.features != "inception",
        "clip_score": old["clip"] == args.clip,
    }
    reference = args.out / "rows/reference.safetensors"
    if kept["distance"] and reference.exists():
        files.write_tensors(reference, checkpoints.read_file(reference), {"key": keys["distance"]})
    paths = runs.written(args.out, ["rows/*.json"])
    stored = {path: checkpoints.read_json(path) for path in paths}
    plain = stored.get(args.out / "rows/none-exact.json", {})
    plain_seconds = plain.get("seconds") or plain.get("figures", {}).get("seconds", [None])[0]
    for path, row in stored.items():
        if "method" in row:  # from an upgrade that was stopped
            continue
        method = shapes._replace(**{key: row[key] for key in ("draft", "rule", "k", "budget")})
        row["speed_up"] = plain_seconds and plain_seconds / row["seconds"]
        metrics = [name for name in keys if kept.get(name) and row[name] is not None]
        columns = ["tokens_a_step", "seconds", "speed_up", "pooled_share", *metrics]
        figures = {name: rows.Estimate(row[name]) for name in columns}
        measured = {name: keys[name] for name in metrics}
        files.write_json(path, rows.Row(method.effective()._asdict(), figures, measured).stored())
    return found


def chose_from_the_first(recorded: Settings) -> bool:
    """Format 1 took the first prompts where today's spreads them, and such a run goes on so."""
    return recorded.get("format") == 1 or recorded.get("choice") == "first"
