"""Tree attention, written plainly."""

import torch


def visible(parents, prefix, start, queries, slots):
    """bool [M,S] for one request, by walking up from each node."""
    seen = torch.zeros(len(parents), slots, dtype=torch.bool)
    seen[:, start:prefix] = True
    for node in range(len(parents)):
        above = node
        while above >= 0:
            seen[node, prefix + above] = prefix + above >= start or above == node
            above = parents[above]
    return seen[-queries:]


def plain(q, k, v, seen, scale):
    k, v = (x.nan_to_num(0).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return (q @ k.mT * scale).masked_fill(~seen[:, None], -torch.inf).softmax(-1) @ v
