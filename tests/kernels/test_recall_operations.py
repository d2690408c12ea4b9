"""`grow_tree` and `remember`, against a plain loop over lists that keeps whole paths."""

import math
import random

import pytest
import torch

from lantern_kernels.ops.recall import CHOICES, empty_memory, grow_tree, remember

WEIGHTS = (20, 5, 2, 3, 10, 3)


def differing(mine, theirs):
    return sum(w for w, a, b in zip(WEIGHTS, mine, theirs, strict=True) if a != b)


def offers(entry, mismatch):
    """(token, cost) for the children that an entry proposes."""
    odds = [math.exp(s / (0.2 + math.sqrt(mismatch / 20))) for s in entry["scores"]]
    chances = [x / sum(odds) * (1 - min(mismatch, 43) / 75) for x in odds]
    return [(t, int(-64 * math.log(p))) for t, p in zip(entry["choices"], chances, strict=True)]


def grow(entries, size, image, forced, length, row, nodes, spine):
    """One request's nodes, as dictionaries. `entries` maps an entry's number to its contents."""
    tree, waiting = [], [(0, -1, 0, image[-1])]  # cost, parent, rank, token
    while waiting and len(tree) < nodes:
        first = [w for w in waiting if w[1:3] == (len(tree) - 1, 0) and len(tree) <= spine]
        waiting.remove(taken := min(first or waiting))
        cost, parent, _, token = taken
        path = [*tree[parent]["path"], token] if tree else image
        position, along = len(path), [*image[:-1], *(n["token"] for n in tree), token]
        near = [(path, position - back) for back in (1, 2, 3)]
        near += [(along, position - row + side) for side in (1, 0, -1)]
        context = [tokens[at] if at >= 0 else -1 for tokens, at in near]
        ranked = sorted(
            (e["handicap"] + differing(context, e["context"]), e["depth"], number)
            for number, e in entries.items()
            if e["position"] == position
        )
        mismatch, _, nearest = next((r for r in ranked if r[2] < size * 3 // 4), (None, 0, 0))
        source = tree[parent]["passes"] if tree else size
        if forced is not None and forced[min(position, length - 1)] >= 0:
            children = [(forced[min(position, length - 1)], 0)]
        elif ranked:
            children = offers(entries[ranked[0][2]], ranked[0][0])
        else:
            children = [(context[4] if context[4] >= 0 else token, 147)]
        if position < length - 1:
            waiting += [(cost + c, len(tree), rank, t) for rank, (t, c) in enumerate(children)]
        tree.append({
            "token": token, "parent": parent, "position": position, "path": path,
            "context": context, "depth": position - len(image), "source": source,
            "nearest": nearest, "trust": 0 if mismatch is None else 1 - mismatch / 75,
            "handicap": (43 if mismatch is None else mismatch) * 5 // 8,
            "passes": ranked[0][2] if ranked else source,
        })  # fmt: skip
    return tree


def random_choices(rng):
    """Few tokens, so that contexts match. Sometimes none, as from a row of NaN."""
    count = rng.choice([0, 1, 3, 3, 5, 8, 8, 8])
    tokens = rng.sample(range(max(count, 3)), count)
    return tokens, sorted(rng.gauss(0, 1) for _ in range(count))[::-1]


@pytest.mark.parametrize(
    ("length", "row", "most", "forces"),
    [(30, 4, 12, False), (21, 5, 7, True), (400, 20, 256, False)],
)
def test_an_image_of_trees(length, row, most, forces, fused_or_reference, device):
    """Sizes change from step to step, guesses come between passes, and the ring wraps."""
    interpreted = fused_or_reference == "triton" and device.type == "cpu"
    rng, on = random.Random(length), {"backend": fused_or_reference}
    batch, steps = (1, 2 if most == 256 else 6) if interpreted else (2, 5 if most == 256 else 24)
    memory, loops = empty_memory(batch, most, device), [{} for _ in range(batch)]
    size = memory.keys.shape[2]
    image = torch.tensor([[rng.randrange(3) for _ in range(length)] for _ in range(batch)])
    forced = [9 if (i + 1) % row == 0 else -1 for i in range(length)] if forces else None
    count, branched = torch.ones(batch, dtype=torch.int64), False
    for step in range(steps):
        nodes = 12 if interpreted and most == 256 else rng.choice([most, most, 2, most // 2])
        shape = {"length": length, "row": row, "nodes": nodes, "spine": nodes // 2}
        grown = grow_tree(
            memory, image.to(device), count.to(device), **shape, **on,
            forced=torch.tensor(forced, device=device) if forces else None,
        )  # fmt: skip
        guessing, turn = step % 3 == 2, step * 5
        choices = torch.full((batch, nodes, CHOICES), -1)
        scores = torch.full(choices.shape, -torch.inf)
        entries = [
            size * 3 // 4 + n if guessing else (turn * nodes + n) % (size * 3 // 4)
            for n in range(nodes)
        ]
        for b, loop in enumerate(loops):
            tree = grow(loop, size, image[b, : count[b]].tolist(), forced, **shape)
            branched |= any(0 < node["parent"] < n - 1 for n, node in enumerate(tree))
            for name, found, padding in [
                ("token", grown.tokens, -1), ("parent", grown.parents, -1),
                ("position", grown.positions, -1), ("source", grown.source, 0),
                ("nearest", grown.nearest, 0), ("trust", grown.trust, 0),
            ]:  # fmt: skip
                expected = [node[name] for node in tree] + [padding] * (nodes - len(tree))
                assert found[b].tolist() == pytest.approx(expected), (step, name)
            for n, entry in enumerate(entries):
                loop.pop(entry, None)
                tokens, values = random_choices(rng) if n < len(tree) else ([], [])
                if tokens:
                    choices[b, n, : len(tokens)] = torch.tensor(tokens)
                    scores[b, n, : len(tokens)] = torch.tensor(values)
                    loop[entry] = tree[n] | {"choices": tokens, "scores": values}
                    loop[entry]["handicap"] *= guessing
        passes = None if guessing else torch.full((batch,), turn, device=device)
        stored = remember(memory, grown, choices.to(device), scores.to(device), passes, **on)
        assert stored.tolist() == [entries] * batch
        count = (count + torch.tensor([rng.randrange(4) for _ in loops])).clamp(max=length)
    assert branched
