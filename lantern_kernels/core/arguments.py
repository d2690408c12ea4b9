"""Checked arguments, grouped so that they reach every back end by name."""

from typing import NamedTuple

from torch import Tensor

Setting = float | Tensor  # one number for all requests, or a [B] tensor


class Target(NamedTuple):
    """Everything that decides the target distribution p."""

    logits: Tensor  # [B,N,V]
    uncond: Tensor | None  # [B,N,V]
    cfg_scale: Setting
    temperature: Setting
    top_k: Setting
    top_p: Setting
    lo: int  # only the columns from `lo` to `hi` - 1 are read
    hi: int


class Drafts(NamedTuple):
    tokens: Tensor  # [B,N]
    parents: Tensor | None  # [N] or [B,N]; None is a chain
    probs: Tensor | None  # [B,N,V], if the children were sampled
    uniforms: Tensor | None  # [B,N]; None only if every request is greedy
    max_depth: int  # N, which no tree reaches, where a bound is not known
    max_children: int


class Pooling(NamedTuple):
    """A rule. Row j and entry j of `neighbors` mean token `offset` + j."""

    kind: int  # one of the numbers in rules.py
    neighbors: Tensor | None  # [C,k]; None under the exact rule
    budget: Setting  # delta or the ratio
    offset: int


class Progress(NamedTuple):
    """How far a decoder's B images have come. All are int64, and `commit` updates them."""

    tokens: Tensor  # [B,length]
    path: Tensor  # [B,length]: the node that each token followed
    count: Tensor  # type: ignore[assignment]  # [B]: tokens so far; `length` means finished
    last: Tensor  # [B,1]: the newest token
    root: Tensor  # [B,rows]: cache slots, which advance with `count`
    steps: Tensor  # [B]
    relaxed: Tensor  # [B]
    status: Tensor  # [B]
