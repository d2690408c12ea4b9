"""A case for each operation that a decoder's engine and drafters use."""

from typing import Any

import torch
from torch import Tensor

from ..core.arguments import Progress
from ..core.verdict import Verdict
from ..ops import bookkeeping, coupling, drafting
from .case import Case, Sizes


def _tokens(s: Sizes, *shape: int) -> Tensor:
    return torch.randint(s.vocabulary, (s.batch, *shape))


def _progress(s: Sizes) -> Progress:
    steps, relaxed, status = torch.zeros(3, s.batch, dtype=torch.int64)
    tokens = _tokens(s, s.slots)
    path = _tokens(s, s.slots)
    count = s.lengths() + s.nodes - 1
    root = count[:, None].repeat(1, 2)
    return Progress(tokens, path, count, _tokens(s, 1), root, steps, relaxed, status)


def place_nodes(backend: str, tokens: Tensor, depth: Tensor, *progress: Tensor) -> Any:
    return bookkeeping.place_nodes(tokens, depth, Progress(*progress), 10, backend=backend)


def _placed(s: Sizes) -> tuple[Tensor, ...]:
    return _tokens(s, s.nodes), torch.randint(6, (s.batch, s.nodes)), *_progress(s)


def commit(backend: str, packed: Tensor, *progress: Tensor) -> Any:
    batch = len(progress[0])
    bookkeeping.commit(
        Progress(*progress),
        Verdict(batch, (len(packed) // batch - 3) // 2, packed),
        backend=backend,
    )
    return progress


def _verdict(s: Sizes) -> tuple[Tensor, ...]:
    length = torch.randint(1, 6, (s.batch,))
    fields = _tokens(s, 2 * s.nodes).flatten(), length, length // 2, length * 0
    return torch.cat(fields), *_progress(s)


def couple(backend: str, *inputs: Tensor) -> Any:
    p, q, guess, uniforms, temperature, shift = inputs
    return coupling.couple(p, q, guess, uniforms, temperature, shift, None, backend=backend)


def _guesses(s: Sizes) -> tuple[Tensor, ...]:
    p = s.probabilities()
    uniforms = torch.randint(1024, (s.batch, s.rows, 2)) / 1024
    q = (p + s.probabilities()) / 2
    temperature = (torch.randperm(s.batch) % 2).float()
    return p, q, q.argmax(-1), uniforms, temperature, torch.randint(4, (s.batch,))


def likeliest(backend: str, probs: Tensor, above: Tensor) -> Any:
    return drafting.likeliest(probs, above, 4, backend=backend)


def gather_inputs(backend: str, *inputs: Tensor) -> Any:
    table, ids, tokens, picks, states, parents = inputs
    return drafting.gather_inputs(table, ids, tokens, picks, states, parents, backend=backend)


def _embeddings(s: Sizes) -> tuple[Tensor, ...]:
    width = s.heads * s.head_width
    picks, parents = torch.randint(s.nodes, (2, s.batch, 10))
    table = s.normal(100, width)
    states = s.normal(2 * s.batch, s.nodes, width)
    return table, torch.randint(100, (s.vocabulary,)), _tokens(s, s.nodes), picks, states, parents


CASES = [
    Case("place_nodes", place_nodes, _placed),
    Case("commit", commit, _verdict, in_place=True),
    Case("couple", couple, _guesses),
    Case("likeliest", likeliest, lambda s: (s.probabilities(), -torch.rand(s.batch, s.rows))),
    Case("gather_inputs", gather_inputs, _embeddings),
]
