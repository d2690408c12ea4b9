"""Other decoders' filters, as arguments of `verify` or as changes to the logits.

A draft that a filter such as top-k *cut* may still pool its neighbors, and a *masked* one may not.
Other decoders write -inf for both, so running their filters would quietly turn cuts into masks.
"""

from typing import Any

import torch
from torch import Tensor

from ..reference import masks

# How far below its row's maximum a cut token is put: its probability is 0 in fp32 from 104 on, and
# from MASK_GAP on it would be masked.
_CUT_GAP = masks.MASK_GAP / 2

# For each setting of `verify`, the last that it applies first: {a warper's class: its attribute}.
_SETTINGS = {
    "top_p": {"TopPLogitsWarper": "top_p"},
    "top_k": {"TopKLogitsWarper": "top_k", "InterleavedTopKLogitsWarper": "image_top_k"},
    "temperature": {"TemperatureLogitsWarper": "temperature"},
}
_CUTTING = ("TopK", "InterleavedTopK", "TopP", "TopH", "MinP", "Typical", "Epsilon", "Eta")
_WARPERS = {f"{name}LogitsWarper" for name in (*_CUTTING, "Temperature")}  # they mask nothing


def unmask_cuts(filtered: Tensor, masked: Tensor) -> Tensor:
    """fp32 logits [...,V] with the softmax of `filtered`, in which only `masked` tokens are masked.

    `verify` must take them at temperature 1 and without guidance, which would move the cut tokens.
    """
    shifted = filtered - filtered.amax(-1, keepdim=True)
    return torch.where(masked, shifted, shifted.clamp(min=-_CUT_GAP))


def _name(step: Any) -> str:
    return type(step).__name__


def _run(steps: list[Any], logits: Tensor) -> Tensor:
    """Works on an fp32 copy with -inf at hard masks, which no processor can then lift."""
    logits = torch.where(masks.hard_masks(logits), -torch.inf, logits.float())
    for step in steps:
        takes_ids = _name(step) != "InterleavedTopKLogitsWarper"  # Lumina's
        logits = step(None, logits) if takes_ids else step(logits)
    return logits


def trailing_filters(processors: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Splits transformers' or LANTERN's logits processors, which it tells apart by name.

    Returns those that must be run, and the warpers after them as settings of `verify`.
    """
    pending = list(processors)
    settings = {}
    for setting, attributes in _SETTINGS.items():
        last = pending[-1] if pending else None
        attribute = attributes.get(_name(last))
        usual = getattr(last, "min_tokens_to_keep", 1) == 1
        usual = usual and getattr(last, "filter_value", -torch.inf) == -torch.inf
        if attribute and usual and getattr(last, attribute) > 0:
            settings[setting] = getattr(pending.pop(), attribute)
    return pending, settings


def translate(processor: Any, logits: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """`logits` [N,V] after the processors that `verify` cannot express, and its settings."""
    if processor is None:
        return logits, {"temperature": 0.0}
    several = isinstance(processor, (list, tuple))
    pending, settings = trailing_filters(list(processor) if several else [processor])
    if not pending:
        return logits, settings
    filtered = _run(pending, logits)
    masking = [step for step in pending if _name(step) not in _WARPERS]
    if len(masking) == len(pending):
        return filtered, settings
    if "temperature" in settings:  # `verify` would move the cut tokens
        filtered = filtered / settings.pop("temperature")
    # A token is masked if it would be without the warpers.
    return unmask_cuts(filtered, masks.far_below(_run(masking, logits))), settings
