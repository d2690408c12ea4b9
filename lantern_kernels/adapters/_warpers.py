"""transformers' logits processors as arguments of `verify`, told apart by name.

A draft that top-k or top-p cut may still pool its neighbors, and a masked one may not. Processors
write -inf for both, so running them all would quietly turn cuts into masks.
"""

from typing import Any

import torch
from torch import Tensor

_PARAMETERS = {  # the last that `verify` applies comes first
    "TopPLogitsWarper": "top_p",
    "TopKLogitsWarper": "top_k",
    "TemperatureLogitsWarper": "temperature",
}
_CUTS = {f"{name}LogitsWarper" for name in ("TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")}


def translate(processor: Any, logits: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Returns `logits` [N,V] after the processors that `verify` cannot express, and the rest."""
    if processor is None:
        return logits, {"temperature": 0.0}
    pending = list(processor) if isinstance(processor, (list, tuple)) else [processor]
    settings = {}
    for name, parameter in _PARAMETERS.items():
        last = pending[-1] if pending else None
        usual = getattr(last, "min_tokens_to_keep", 1) == 1
        usual = usual and getattr(last, "filter_value", -torch.inf) == -torch.inf
        if type(last).__name__ == name and usual and getattr(last, parameter) > 0:
            settings[parameter] = getattr(pending.pop(), parameter)
    if pending:
        logits = torch.where(logits == torch.finfo(logits.dtype).min, -torch.inf, logits.float())
    for step in pending:
        before, logits = logits, step(None, logits)
        if type(step).__name__ in _CUTS:  # probability 0, but no mask
            logits = torch.where((logits == -torch.inf) & (before > -torch.inf), -1e30, logits)
    return logits, settings
