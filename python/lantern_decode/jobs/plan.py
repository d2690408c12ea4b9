"""Which images a run draws: each one's prompt, seed and sampling settings."""

import itertools
import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..engine.request import SAMPLING, Request
from ..errors import BadType, BadValue
from ..io import runs
from ..io.prompts import Entry, read_prompts, spread
from ..models.base import ImageModel
from . import limits
from .run_folder import Settings

_log = logging.getLogger(__name__)
_OWN = ("seed", *SAMPLING, "negative_prompt")  # the settings that one prompt may have
_TURN = 2**32  # added to a prompt's own seed each time it repeats, to stay clear of the others'
_SHOWN = 5  # prompts that a message names


@dataclass(frozen=True)
class PromptFile:
    """A file or folder of prompts, with the name of their column and its encoding if need be."""

    path: str | os.PathLike[str]
    column: str | None = None
    encoding: str | None = None


Prompts = Iterable[int | str | Request] | PromptFile | os.PathLike[str] | None


@dataclass(frozen=True)
class Sampling:
    """For the prompts that have no settings of their own. None takes the model's."""

    cfg_scale: float | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    negative_prompt: str | None = None

    def __post_init__(self) -> None:
        Request(0, **vars(self))  # which checks them


def _entry(place: int, item: int | str | Request) -> Entry:
    request = item if isinstance(item, Request) else Request(item)
    if request.prefix is not None or not isinstance(request.prompt, (int, str)):
        raise BadType(f"prompt {place}: a run folder records only labels and text, and no prefix")
    own = {name: getattr(request, name) for name in _OWN if getattr(request, name) is not None}
    return Entry(request.prompt, settings=own)


def open_prompts(given: Prompts) -> PromptFile | list[Entry] | None:
    """Checks what it can without knowing the model."""
    if given is None:
        return None
    if isinstance(given, os.PathLike):
        given = PromptFile(given)
    if isinstance(given, PromptFile):
        if not os.path.exists(given.path):
            raise BadValue(f"{given.path} does not exist")
        return given
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise BadType(f"prompts must be a list, such as [{given!r}], a Path or a PromptFile")
    items = list(itertools.islice(given, limits.IMAGES + 1))
    if not items:
        raise BadValue("the list of prompts is empty")
    limits.check("the number of prompts", len(items), limits.IMAGES)
    return [_entry(place, item) for place, item in enumerate(items)]


def entries_for(
    model: ImageModel, opened: PromptFile | list[Entry] | None, pinned: Settings
) -> list[Entry]:
    """With no prompts, every class."""
    if isinstance(opened, PromptFile):
        settings = not pinned.get("ignores_row_settings")
        path = Path(opened.path)
        return read_prompts(path, bool(model.labels), opened.column, opened.encoding, settings)
    if opened is None and not model.labels:
        raise BadValue("this model reads captions; give --prompt or --prompts")
    return opened or [Entry(label) for label in range(model.labels)]


def _in_one_form(own: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """A digest would tell a guidance scale of 2 from one of 2.0."""
    return sorted((name, float(x) if name in SAMPLING else x) for name, x in own.items())


class Plan:
    """`count` images: whole turns through `entries`, then the rest at even steps.

    Image i has the seed `seed` + i, so a further turn leaves the earlier images as they were.
    `pinned` is the run folder's.
    """

    def __init__(
        self,
        model: ImageModel,
        entries: Sequence[Entry],
        count: int,
        seed: int,
        sampling: Sampling,
        pinned: Settings,
    ) -> None:
        self.model = model
        self.seed = seed
        self.turn = min(len(entries), count)  # images in the first turn
        self.asked = spread(entries, count)  # which identify the run
        self.entries = [Entry(prompt) for prompt in pinned.get("prompts", ())] or self.asked
        cfg_scale = model.cfg_scale if sampling.cfg_scale is None else sampling.cfg_scale
        self.defaults: dict[str, Any] = {
            "cfg_scale": float(cfg_scale),
            "temperature": float(sampling.temperature),
            "top_k": int(model.top_k if sampling.top_k is None else sampling.top_k),
            "top_p": float(sampling.top_p),
            "negative_prompt": (sampling.negative_prompt or "").strip() or None,
        }

    def __len__(self) -> int:
        return len(self.entries)

    def _own(self, entry: Entry) -> dict[str, Any]:
        own = {**self.defaults, **entry.settings}
        return own | {"negative_prompt": None} if own["cfg_scale"] == 1 else own

    def request(self, index: int) -> Request:
        """With every setting filled in."""
        entry = self.entries[index]
        own = self._own(entry)
        if "seed" not in own:
            own["seed"] = self.seed + index
        elif index >= self.turn:
            own["seed"] = (own["seed"] + index // self.turn * _TURN) % 2**64
        return Request(entry.prompt, **own)

    def settings(self, images: int | None = None) -> Settings:
        """What identifies the first `images`, or all of them."""
        asked = self.asked[:images]
        own = [_in_one_form(entry.settings) for entry in asked]
        return effective_sampling(self.defaults, self.model) | {
            "negative_prompt": self.defaults["negative_prompt"] if self._steers() else None,
            "seed": self.seed,
            "prompts": runs.digest([entry.prompt for entry in asked]),
            "row_settings": runs.digest(own) if any(own) else None,
        }

    def _steers(self) -> bool:
        """Whether any image is guided, so that a negative prompt can matter."""
        return any(self._own(entry)["cfg_scale"] != 1 for entry in self.entries[: self.turn])

    def check(self, begun: bool) -> None:
        """Refuses what the model cannot draw. In a run that has `begun`, a caption fails alone."""
        self.model.check_negative(self.defaults["negative_prompt"])
        distinct = {(e.prompt, *e.settings.items()): e for e in self.entries[: self.turn]}
        errors: dict[str, str] = {}  # each different one, with its first entry
        for entry, error in itertools.islice(self._errors(distinct.values(), begun), 100):
            where = "" if entry.source_index is None else f"entry {entry.source_index + 1}: "
            errors.setdefault(error, where + error)
        if errors:
            shown = list(errors.values())
            raise BadValue("; ".join(shown[:_SHOWN] + ["and more"] * (len(shown) > _SHOWN)))

    def _errors(self, entries: Iterable[Entry], begun: bool) -> Iterator[tuple[Entry, str]]:
        for entry in entries:
            try:
                request = Request(entry.prompt, **entry.settings)
                if self.model.labels or not begun:
                    self.model.check(request.prompt)
                    self.model.check_negative(request.negative_prompt)
            except BadValue as error:
                yield entry, str(error)

    def announce(self) -> None:
        """Says whatever may not be as the caller expects."""
        first = self.entries[: self.turn]
        prompts = list(dict.fromkeys(entry.prompt for entry in first))
        if not self.model.labels:
            shown = ", ".join(repr(str(prompt)[:60]) for prompt in prompts[:_SHOWN])
            shown += ", ..." * (len(prompts) > _SHOWN)
            _log.info("prompts to draw (%s): %s", f"{len(prompts):,}", shown)
            negatives = (self._own(entry)["negative_prompt"] for entry in first)
            warn_of_cut_captions(self.model, [*prompts, *filter(None, negatives)])
        if own := [name for name in _OWN if any(name in entry.settings for entry in first)]:
            _log.info("prompts that have their own %s use that", ", ".join(own))
        if (least := min(self._own(entry)["cfg_scale"] for entry in first)) < 1:
            effect = "weakens" if least > 0 else "ignores" if least == 0 else "steers away from"
            message = f"a guidance scale of {least:g} {effect} the prompt; --cfg 1 is guidance off"
            warnings.warn(message, stacklevel=3)
        if self.defaults["negative_prompt"] and not self._steers():
            warnings.warn("--negative-prompt has no effect under --cfg 1", stacklevel=3)


def warn_of_cut_captions(model: ImageModel, prompts: Iterable[int | str]) -> None:
    if cut := [prompt for prompt in dict.fromkeys(prompts) if model.truncates(prompt)]:
        warnings.warn(
            f"{len(cut):,} of the captions are longer than the model reads, and are cut as its "
            f"authors cut them; the first begins {str(cut[0])[:40]!r}",
            stacklevel=3,
        )


def effective_sampling(sampling: Settings, model: ImageModel) -> Settings:
    """A filter that removes nothing is None."""
    filters = sampling["temperature"] > 0
    top_k = sampling["top_k"]
    top_p = sampling["top_p"]
    return {
        "cfg_scale": sampling["cfg_scale"],
        "temperature": sampling["temperature"],
        "top_k": top_k if filters and 0 < top_k < model.vocabulary else None,
        "top_p": top_p if filters and top_p < 1 else None,
    }
