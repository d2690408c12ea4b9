"""EAGLE's loss and accuracy."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.base import ImageModel, Prefix
from ..models.eagle import read_sequence


class Prediction(NamedTuple):
    """For every token but the first, which no one drafts."""

    states: Tensor
    logits: Tensor
    target_states: Tensor
    target_logits: Tensor


def predict(
    network: nn.Module, model: ImageModel, prefix: Prefix, tokens: Tensor, noise: float
) -> Prediction:
    """Teacher forcing, with uniform noise of width `noise` on the states that the network reads."""
    index = torch.arange(1, model.length, device=tokens.device)[None]
    states = model.states(prefix, tokens[:, :-1])
    inputs = states[:, :-1].float()
    inputs = inputs + noise * (torch.rand_like(inputs) - 0.5)
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=model.dtype != torch.float32):
        guesses = read_sequence(network, model, prefix, tokens[:, :-1], inputs)
    guesses = guesses[:, 1 - model.length :]
    states = states[:, 1 - model.length :]
    logits = model.head(guesses.to(model.dtype), index)
    return Prediction(guesses.float(), logits, states.float(), model.head(states, index))


def training_loss(p: Prediction) -> Tensor:
    target = p.target_logits.softmax(-1, torch.float32).flatten(0, 1)
    tokens = F.cross_entropy(p.logits.float().flatten(0, 1), target)
    return F.smooth_l1_loss(p.states, p.target_states) + 0.1 * tokens


def top3_hits(p: Prediction) -> Tensor:
    """[B,length-1]: 1 where the target's likeliest token is among the drafter's three."""
    top = p.logits.topk(min(3, p.logits.shape[2])).indices
    return (top == p.target_logits.argmax(-1, keepdim=True)).any(-1).float()
