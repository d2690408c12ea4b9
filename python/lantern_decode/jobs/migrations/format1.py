"""What only folders of format 1 need.

Format 1 knew weights by a weaker fingerprint. Where that matches what is loaded now, today's
takes its place. Where it does not, it stays, and the run is refused as a different one.
"""

import itertools
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import BadValue
from ...evaluation import rows
from ...evaluation.quality import Metric
from ...io import checkpoints, files, runs
from ...method import Method
from ..model_files import ModelFiles, RunModel, device_of, dtype_name
from ..plan import effective_sampling
from ..run_folder import RunFolder, Settings
from ..sweep_metrics import Metrics


def _assume(run: RunFolder, what: str) -> None:
    message = f"this folder's older format did not record {what}"
    run.before_change.append(lambda: warnings.warn(message, stacklevel=1))


def translate(run: RunFolder, model: ModelFiles) -> None:
    old = run.recorded
    if "dtype" not in old:
        usual = torch.float32 if device_of(model).type == "cpu" else torch.bfloat16
        old["dtype"] = dtype_name(model.dtype or usual)
        _assume(run, f"the dtype; it was taken to be {old['dtype']}")
    old["dtype"] = old["dtype"].removeprefix("torch.")
    if "images" in old:
        _assume(run, "what the images hold; no change was assumed")
    if run.command != "generate":
        old["choice"] = "first"


def _bits(weights: Iterable[Tensor]) -> int:
    parts = (part for weight in weights for part in weight.detach().flatten().split(2**24))
    return sum(int(part.bfloat16().view(torch.int16).sum()) for part in parts)


def _model_bits(source: RunModel) -> int:
    """Of the weights that were the model's parameters in format 1, without its VQGAN's."""
    model = source.loaded
    family = type(model).__name__
    # These families' heads were buffers.
    skipped = ("vq.", "output.") if family in ("Anole", "Lumina", "Emu3") else ("vq.",)
    total = _bits(x for name, x in model.named_parameters() if not name.startswith(skipped))
    if family in ("Anole", "Lumina"):  # these kept the VQ encoder of their checkpoint
        stored = checkpoints.read_weights(checkpoints.locate(source.path))
        keys = [key for key in stored if "vqmodel." in key and ".decoder." not in key]
        total += _bits(stored[key].to(model.dtype) for key in keys)
    return total


def _drafter_digest(source: RunModel) -> str:
    return runs.digest(_bits(source.drafter.parameters() if source.drafter else ()))


def identify_model(run: RunFolder, source: RunModel) -> None:
    """Needs the weights, so only these folders load them before they can be refused."""
    old = run.recorded
    run.check(source.outlined())
    alone = _model_bits(source)
    vq = _bits(source.loaded.vq.parameters() if source.loaded.vq else ())
    known = dict(source.fingerprints)
    if old["model"] not in (runs.digest(alone), runs.digest(alone + vq)):
        del known["model"]
    encoder = old["text_encoder"]
    if encoder and Path(encoder).resolve() != Path(source.text_encoder or "").resolve():
        del known["text_encoder"]
    old |= known
    run.check(source.fingerprints)
    if "cfg_scale" in old:
        old |= effective_sampling(old, source.outline)


def identify_drafter(run: RunFolder, source: RunModel) -> None:
    if run.recorded["drafter"] == _drafter_digest(source):
        run.recorded["drafter"] = source.drafter_fingerprint


def identify_reference(
    run: RunFolder, metrics: Metrics, paths: Sequence[Path], contents: str | None
) -> None:
    names = [str(path.relative_to(metrics.reference or "")) for path in paths] or None
    run.check({"reference": runs.digest(names)})
    run.recorded["reference"] = contents
    if names:
        _assume(run, "what the reference images hold; no change was assumed")


def _shapes(digest: str, source: RunModel, trees: Sequence[Any]) -> Settings:
    """Format 1 kept one digest of the drafter, tree and window, so they are searched for."""
    drafters = {runs.digest(0): None, _drafter_digest(source): source.drafter_fingerprint}
    for drafter, tree, window in itertools.product(drafters, [None, *trees], range(1, 256)):
        if runs.digest([drafter, tree, window]) == digest:
            return {"drafter": drafters[drafter], "tree": tree, "window": window}
    raise BadValue(
        "this sweep is in an older format, and began with another --drafter or --tree; give "
        "those once to upgrade it, and others will add rows from then on"
    )


def rewrite_rows(
    run: RunFolder,
    source: RunModel,
    metrics: Metrics,
    measures: dict[str, Metric],
    trees: Sequence[Any],
) -> None:
    """The rows have no tokens, and keep their figures if the metrics are the same."""
    old = run.recorded
    shapes = _shapes(old.pop("drafter"), source, trees)
    features = (old.pop("features"), old.pop("feature_size"))
    kept = {}
    # Its Inception features came from images that were resized in another way than FID's.
    if features == (metrics.features, metrics.feature_size) and features[0] != "inception":
        kept["distance"] = measures["distance"].key
    if old.pop("clip") == metrics.clip and "clip_score" in measures:
        kept["clip_score"] = measures["clip_score"].key
    run.before_change.append(lambda: _write_rows(run.path / "rows", shapes, kept))


def _write_rows(folder: Path, shapes: Settings, kept: dict[str, str]) -> None:
    """`kept` has the key of each metric whose figures still hold."""
    reference = folder / "reference.safetensors"
    if "distance" in kept and reference.exists():
        files.write_tensors(reference, checkpoints.read_file(reference), {"key": kept["distance"]})
    stored = {path: checkpoints.read_json(path) for path in runs.written(folder, ["*.json"])}
    plain = stored.get(folder / "none-exact.json", {})
    plain_seconds = plain.get("seconds") or plain.get("figures", {}).get("seconds", [None])[0]
    for path, row in stored.items():
        if "method" in row:  # from an upgrade that was stopped
            continue
        method = Method.from_stored(shapes | row)
        row["speed_up"] = plain_seconds and plain_seconds / row["seconds"]
        measured = {name: key for name, key in kept.items() if row[name] is not None}
        columns = ["tokens_a_step", "seconds", "speed_up", "pooled_share", *measured]
        figures = {name: rows.Estimate(row[name]) for name in columns}
        files.write_json(path, rows.Row(method.stored(), figures, measured).stored())
