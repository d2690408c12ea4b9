"""The walk at temperature 0, where several siblings can pass and the deepest path wins."""

import torch
from torch import Tensor

from .aggregate import Relaxation, pool
from .drafts import Rows, Trees, Walk, rows_of


def _judge(
    rows: Rows, trees: Trees, rule: Relaxation | None, nodes: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Evaluates the rows of `nodes` [B,R]. Every result is [B,N].

    For a node among them: its argmax, and whether its row is sound. For a child of one: whether
    it is that argmax, and whether it passes.
    """
    z, sound = rows.guided(nodes)
    width = z.shape[-1]
    index = torch.arange(trees.column.shape[1], device=z.device)
    ids = torch.arange(width, dtype=torch.float32, device=z.device)
    best = torch.where(z == z.amax(-1, keepdim=True), ids, width).amin(-1).long()
    own = (index[:, None] == nodes[:, None]).float().argmax(-1)  # each node's place in `nodes`
    above = own.gather(1, trees.parent)
    eligible = (rows_of(trees.children, nodes) & sound[..., None]).any(1)
    exact = passed = trees.column == best.gather(1, above)
    if rule is not None:
        p = z.softmax(-1)
        at = above * width + trees.column
        mine = p.flatten(1).gather(1, at)
        unmasked = ~rows.masked(nodes, z).flatten(1).gather(1, at)
        columns, listed = rule.lookup(trees.column, width)  # [B,N,k]
        at = above[..., None] * width + columns.clamp(max=width - 1)
        masses = p.flatten(1).gather(1, at.flatten(1)).reshape(at.shape) * (columns < width)
        budget = rule.budget(mine[:, None])
        mass = pool(masses[:, None], budget, (listed & unmasked)[:, None])[0][:, 0]
        passed = exact | ((mass > 0) & (mine + mass >= p.amax(-1).gather(1, above)))
    return best.gather(1, own), sound.gather(1, own), exact & eligible, passed & eligible


def walk(rows: Rows, trees: Trees, rule: Relaxation | None, walking: Tensor, early: bool) -> Walk:
    """With `early`, evaluates only the nodes that it reaches; a graph must evaluate all."""
    nodes = trees.column.shape[1]
    index = torch.arange(nodes, device=walking.device)
    root = (index == 0).expand_as(trees.column)
    if early:
        best = torch.zeros_like(trees.column)
        sound = root
        exact = root
        passed = root
        level = root & walking
        while level.any():
            members, frontier = level.float().topk(int(level.sum(1).max()))
            frontier = torch.where(members > 0, frontier, frontier[:, :1])
            new_best, new_sound, new_exact, new_passed = _judge(rows, trees, rule, frontier)
            best = torch.where(level, new_best, best)
            sound = torch.where(level, new_sound, sound)
            level = new_passed & level.gather(1, trees.parent)
            exact = exact | (new_exact & level)
            passed = passed | level
    else:
        best, sound, exact, passed = _judge(rows, trees, rule, index.expand_as(root))
    reached = ~(trees.ancestors & ~(passed | root)[:, None]).any(2)
    end = torch.where(reached, trees.depth * nodes - index, -1).float().argmax(1, keepdim=True)
    relaxed = (rows_of(trees.ancestors, end) & ~(exact | root)[:, None]).sum(2)
    sound = (sound | ~reached).all(1, keepdim=True)
    spent = torch.zeros_like(best).float()
    return Walk(end, best.gather(1, end), relaxed, sound, spent)
