"""Other decoders' filters, as arguments of `verify` or as changes to the logits.

A draft that a filter such as top-k *cut* may still pool its neighbors, and a *masked* one may not.
Other decoders write -inf for both, so running their filters would quietly turn cuts into masks.
"""

from typing import Any

import torch
from torch import Tensor

_CUT = -1e30  # probability 0, but no mask

# For each setting of `verify`, the last that it applies first: {a warper's class: its attribute}.
_SETTINGS = {
    "top_p": {"TopPLogitsWarper": "top_p"},
    "top_k": {"TopKLogitsWarper": "top_k", "InterleavedTopKLogitsWarper": "image_top_k"},
    "temperature": {"TemperatureLogitsWarper": "temperature"},
}
_CUTTING = {
    f"{name}LogitsWarper"
    for name in ("TopK", "InterleavedTopK", "TopP", "TopH", "MinP", "Typical", "Epsilon", "Eta")
}


def _widen(logits: Tensor) -> Tensor:
    """An fp32 copy with -inf at masked tokens: a narrower dtype's lowest value is no mask there."""
    return torch.where(logits == torch.finfo(logits.dtype).min, -torch.inf, logits.float())


def cut(logits: Tensor, where: Tensor) -> Tensor:
    """`logits` with probability 0 at the tokens that `where` marks. Masked tokens stay masked."""
    if logits.dtype == torch.float16:  # it cannot hold _CUT
        logits = _widen(logits)
    return logits.masked_fill(where & (logits > torch.finfo(logits.dtype).min), _CUT)


def translate(processor: Any, logits: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Splits transformers' or LANTERN's logits processors, which it tells apart by name.

    Returns `logits` [N,V] after those that `verify` cannot express, and the rest as its settings.
    """
    if processor is None:
        return logits, {"temperature": 0.0}
    pending = list(processor) if isinstance(processor, (list, tuple)) else [processor]
    settings = {}
    for setting, attributes in _SETTINGS.items():
        last = pending[-1] if pending else None
        attribute = attributes.get(type(last).__name__)
        usual = getattr(last, "min_tokens_to_keep", 1) == 1
        usual = usual and getattr(last, "filter_value", -torch.inf) == -torch.inf
        if attribute and usual and getattr(last, attribute) > 0:
            settings[setting] = getattr(pending.pop(), attribute)
    if pending:
        logits = _widen(logits)
    for step in pending:
        name, before = type(step).__name__, logits
        # Lumina's warper takes no input_ids.
        logits = step(logits) if name == "InterleavedTopKLogitsWarper" else step(None, logits)
        if name in _CUTTING:
            logits = torch.where((logits == -torch.inf) & (before > -torch.inf), _CUT, logits)
    return logits, settings
