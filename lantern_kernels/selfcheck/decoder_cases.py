"""A case for each operation that a decoder's engine and drafters use."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import Progress
from ..ops import bookkeeping, coupling, drafting, recall
from ..verdict import Verdict
from .case import Case, Sizes


def _tokens(s: Sizes, *shape: int) -> Tensor:
    return torch.randint(s.vocabulary, (s.batch, *shape))


def _probs(s: Sizes) -> Tensor:
    """[B,N,V], with sums that are exact."""
    return (4 * torch.randn(s.batch, s.nodes, s.vocabulary)).softmax(-1).mul(1024).floor() / 1024


def _progress(s: Sizes) -> Progress:
    counters = torch.zeros(3, s.batch, dtype=torch.int64)
    images, count = (_tokens(s, s.slots) for _ in range(2)), s.lengths() + s.nodes - 1
    return Progress(*images, count, _tokens(s, 1), count[:, None].repeat(1, 2), *counters)


def place_nodes(backend: str, tokens: Tensor, depth: Tensor, *progress: Tensor) -> Any:
    return bookkeeping.place_nodes(tokens, depth, Progress(*progress), 10, backend)


def _placed(s: Sizes) -> tuple[Tensor, ...]:
    return _tokens(s, s.nodes), torch.randint(6, (s.batch, s.nodes)), *_progress(s)


def commit(backend: str, packed: Tensor, *progress: Tensor) -> Any:
    batch = len(progress[0])
    bookkeeping.commit(Progress(*progress), Verdict(batch, (len(packed) // batch - 3) // 2, packed), backend)
    return progress


def _verdict(s: Sizes) -> tuple[Tensor, ...]:
    length = torch.randint(1, 6, (s.batch,))
    fields = _tokens(s, 2 * s.nodes).flatten(), length, length // 2, length * 0
    return torch.cat(fields), *_progress(s)


def couple(backend: str, *inputs: Tensor) -> Any:
    p, q, guess, uniforms, temperature, shift = inputs
    return coupling.couple(p, q, guess, uniforms, temperature, shift, None, backend)


def _guesses(s: Sizes) -> tuple[Tensor, ...]:
    p, uniforms = _probs(s), torch.randint(1024, (s.batch, s.nodes, 2)) / 1024
    q, temperature = (p + _probs(s)) / 2, (torch.randperm(s.batch) % 2).float()
    return p, q, q.argmax(-1), uniforms, temperature, torch.randint(4, (s.batch,))


def likeliest(backend: str, probs: Tensor, above: Tensor) -> Any:
    return drafting.likeliest(probs, above, 4, backend)


def gather_inputs(backend: str, *inputs: Tensor) -> Any:
    table, ids, tokens, picks, states, parents = inputs
    return drafting.gather_inputs(table, ids, tokens, picks, states, parents, backend)


def _embeddings(s: Sizes) -> tuple[Tensor, ...]:
    width, (picks, parents) = s.heads * s.head_width, torch.randint(s.nodes, (2, s.batch, 10))
    table, states = s.normal(100, width), s.normal(2 * s.batch, s.nodes, width)
    return table, torch.randint(100, (s.vocabulary,)), _tokens(s, s.nodes), picks, states, parents


def grow_tree(backend: str, *inputs: Tensor) -> Any:
    keys, choices, scores, image, count, fields = inputs
    return recall.grow_tree(
        recall.Memory(keys, choices, scores), image, count, length=image.shape[1], row=4,
        nodes=fields.shape[2], spine=2, backend=backend,
    )  # fmt: skip


def remember(backend: str, *inputs: Tensor) -> Any:
    keys, choices, scores, _, count, fields = inputs
    memory, nodes = recall.Memory(keys, choices, scores), fields.shape[2]
    best = choices[:, :nodes].long() + 1, scores[:, :nodes] - 1
    tree = recall.Grown(fields, scores[:, :nodes, 0])
    return recall.remember(memory, tree, *best, count, backend=backend), *memory


def _memory(s: Sizes) -> tuple[Tensor, ...]:
    """Entries near each image's end, over so few tokens that many keys nearly match."""
    keys, choices, scores = recall.empty_memory(s.batch, s.nodes, torch.device("cpu"))
    count = s.lengths()
    keys.random_(3)[:, 0] = count[:, None] + torch.randint(6, keys[:, 0].shape)
    scores = -scores.random_(1, 9).cumsum(-1) / 4
    fields = recall.empty_tree(count, s.nodes)[0].random_(3)
    return keys, choices.random_(3), scores, torch.randint(3, (s.batch, s.slots)), count, fields


CASES = [
    Case("place_nodes", place_nodes, _placed),
    Case("commit", commit, _verdict, in_place=True),
    Case("couple", couple, _guesses),
    Case("likeliest", likeliest, lambda s: (_probs(s), -torch.rand(s.batch, s.nodes))),
    Case("gather_inputs", gather_inputs, _embeddings),
    Case("grow_tree", grow_tree, _memory),
    Case("remember", remember, _memory, in_place=True),
]
