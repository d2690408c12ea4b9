"""Growing a tree of drafts from what earlier passes scored: see docs/drafts.md.

An *entry* of the memory is a node that was scored: its key, and its best tokens with their scores.
Three quarters of the entries are a ring of the target's, and the rest are an EAGLE network's
guesses. A key is the position that the node scores, the six tokens nearest to that position, and
its *standing*: handicap << 8 | depth. Only a guess has a handicap, which adds to every mismatch
with it. csrc/cpu/recall.cpp repeats the constants.
"""

from typing import NamedTuple

import torch
from torch import Tensor

CHOICES = 8  # tokens an entry
KEY = 8  # numbers in a key
FIELDS = KEY + 3  # numbers that `grow_tree` gives for a node
# What a differing token adds to a mismatch: one to three left, then upper right, above, upper left.
WEIGHTS = (20, 5, 2, 3, 10, 3)
WORST = sum(WEIGHTS)
DISTRUST = 75  # the mismatch at which an entry would be worth nothing
UNIT = 64  # a cost is -UNIT * log(probability), cut to an integer so that back ends agree on ties
COPY_COST = 147  # a probability of 0.1
MOST_COST = 2047  # a probability of e^-32
NONE = 1 << 30


class Memory(NamedTuple):
    """Contiguous. E is a multiple of 16 up to 1,024, and zeros are an empty memory."""

    keys: Tensor  # int32 [B,KEY,E]
    choices: Tensor  # int32 [B,E,CHOICES], best first
    scores: Tensor  # fp32 [B,E,CHOICES]

    @property
    def ring(self) -> int:
        """How many of the entries are the target's."""
        return self.keys.shape[2] // 4 * 3


def empty_tree(count: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    fields = count.new_empty((FIELDS, count.shape[0], nodes), dtype=torch.int64)
    return fields, count.new_empty((count.shape[0], nodes), dtype=torch.float32)


def _trust(mismatch: Tensor) -> Tensor:
    """The chance that the right token is among an entry's choices."""
    return 1 - mismatch.clamp(max=WORST).float() / DISTRUST


def _lookup(memory: Memory, key: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The nearest entry, and the nearest of the target's: mismatch << 18 | depth << 10 | entry."""
    mismatch = memory.keys[:, -1] >> 8
    for field, weight in enumerate(WEIGHTS, 1):
        mismatch = mismatch + weight * (memory.keys[:, field] != key[field])
    entry = torch.arange(mismatch.shape[1], device=mismatch.device)
    ranks = (mismatch << 18) + ((memory.keys[:, -1] & 255) << 10) + entry
    ranks = torch.where(memory.keys[:, 0] == key[0], ranks, NONE)
    return ranks.amin(1, keepdim=True), ranks[:, : memory.ring].amin(1, keepdim=True)


def _recalled(memory: Memory, found: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens and costs [B,CHOICES] of the children that an entry offers."""
    at = (found & 1023)[..., None].expand(-1, 1, CHOICES)
    mismatch = found >> 18
    tokens, scores = (x.gather(1, at)[:, 0] for x in (memory.choices, memory.scores))
    gaps = (scores[:, :1] - scores) / (0.2 + (mismatch.float() / WEIGHTS[0]).sqrt())
    gaps = torch.where(tokens >= 0, gaps, torch.inf)
    costs = UNIT * (gaps + ((-gaps).exp().sum(1, keepdim=True) / _trust(mismatch)).log())
    return tokens.long(), torch.where(costs < MOST_COST, costs, MOST_COST).long()


def _children(
    memory: Memory, found: Tensor, copy: Tensor, must: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `_recalled`, but only `copy` if nothing was found, and only `must` if that is not -1."""
    tokens, costs = _recalled(memory, found)
    first = torch.arange(CHOICES, device=found.device) == 0
    tokens = torch.where(found < NONE, tokens, torch.where(first, copy, -1))
    costs = torch.where(found < NONE, costs, COPY_COST)
    if must is None:
        return tokens, costs
    return torch.where(must < 0, tokens, torch.where(first, must, -1)), costs * (must < 0)


def grow_tree(
    memory: Memory,
    image: Tensor,
    count: Tensor,
    forced: Tensor | None,
    length: int,
    row: int,
    nodes: int,
    spine: int,
) -> tuple[Tensor, Tensor]:
    """See ops/recall.py."""
    batch = len(count)
    entries = memory.keys.shape[2]
    device = count.device
    count = count.long().clamp(1, length)[:, None]
    index, rank = (torch.arange(n, device=device) for n in (nodes, CHOICES))
    cells = index[:, None] * CHOICES + rank

    def committed(position: Tensor) -> Tensor:
        return torch.where(position >= 0, image.gather(1, position.clamp(0, length - 1)), -1).long()

    # A cell is one of a node's choices. `frontier` has path cost << 11 | cell for those not yet
    # taken, and `offered` their tokens. `heritage` is a child's position, left tokens and source.
    frontier = torch.full((batch, nodes, CHOICES), NONE, device=device)
    offered = torch.zeros_like(frontier)
    heritage = torch.zeros_like(frontier[..., :4])
    tokens = torch.full((batch, nodes), -1, device=device)
    live = count > 0
    parent = torch.full_like(count, -1)
    cost = torch.zeros_like(count)
    token = committed(count - 1)
    position = count
    source = torch.full_like(count, entries)
    lefts = [committed(count - 2), committed(count - 3)]
    fields = []
    trusts = []
    for node in range(nodes):
        if node:
            best = frontier.flatten(1).amin(1, keepdim=True)
            if node <= spine:
                onward = frontier[:, node - 1, :1]
                best = torch.where(onward < NONE, onward, best)
            live = best < NONE
            cost = best >> 11
            cell = best & 2047
            frontier = torch.where(cells == cell[..., None], NONE, frontier)
            parent = cell >> 3
            token = offered.flatten(1).gather(1, cell)
            passed = heritage.gather(1, parent[..., None].expand(-1, 1, 4))
            position, *lefts, source = passed.unbind(2)
        tokens = torch.where((index == node) & live, token, tokens)
        above = []
        for back in (row - 1, row, row + 1):  # the spine stands in for any drafts up there
            ahead = position - back - count + 1
            drafted = tokens.gather(1, ahead.clamp(0, nodes - 1))
            above.append(torch.where(ahead > 0, drafted, committed(position - back)))
        key = [position, token, *lefts, *above]
        found, true = _lookup(memory, key)
        known = found < NONE
        mismatch = (true >> 18).clamp(max=WORST)

        must = None if forced is None else forced[position.clamp(0, length - 1)]
        copy = torch.where(above[1] >= 0, above[1], token)
        choices, costs = _children(memory, found, copy, must)
        offers = ((cost * live + costs) << 11) + node * CHOICES + rank
        offers = torch.where(live & (choices >= 0) & (position < length - 1), offers, NONE)
        own = (index == node)[:, None]
        frontier = torch.where(own, offers[:, None], frontier)
        offered = torch.where(own, choices[:, None], offered)
        passed = torch.cat(
            [position + 1, token, lefts[0], torch.where(known, found & 1023, source)], 1
        )
        heritage = torch.where(own, passed[:, None], heritage)

        # The network's guess for this node would make up for 3/8 of the mismatch.
        standing = ((mismatch * 5 >> 3) << 8) + position - count
        described = torch.where(live, torch.cat([*key, standing, parent], 1), -1)
        fields.append(torch.cat([described, source * live, (true & 1023) * live], 1))
        trusts.append(torch.where(live & (true < NONE), _trust(mismatch), 0.0))
    return torch.cat([x.t()[..., None] for x in fields], 2).contiguous(), torch.cat(trusts, 1)


def remember(
    memory: Memory, fields: Tensor, choices: Tensor, scores: Tensor, steps: Tensor | None
) -> Tensor:
    """See ops/recall.py."""
    _, batch, nodes = fields.shape
    index = torch.arange(nodes, device=fields.device)
    position = torch.where(choices[..., 0] >= 0, fields[0], -1)
    standing = fields[KEY - 1]
    if steps is None:
        entries = (memory.ring + index).expand(batch, nodes)
    else:
        turn = (steps[:, None] & 0xFFFFF) * nodes + index
        entries = turn - turn // memory.ring * memory.ring
        standing = standing & 255
    keys = torch.cat([position[None], fields[1 : KEY - 1], standing[None]]).transpose(0, 1)
    memory.keys.scatter_(2, entries[:, None].expand_as(keys), keys.int())
    memory.choices.scatter_(1, entries[..., None].expand_as(choices), choices.int())
    memory.scores.scatter_(1, entries[..., None].expand_as(scores), scores)
    return entries.contiguous()
