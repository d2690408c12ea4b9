import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lantern_kernels as lk


def check(parents, backend, device):
    tree = lk.Tree(torch.tensor(parents, device=device), backend=backend)
    for row, depth, mask in zip(parents, tree.depth.tolist(), tree.mask.tolist(), strict=True):
        for node in range(len(row)):
            path = [node]
            while 0 <= row[path[-1]] < path[-1]:
                path.append(row[path[-1]])
            assert depth[node] == len(path) - 1
            assert mask[node] == [other in path for other in range(len(row))]


@pytest.mark.parametrize("name", ["reference", "triton"])
@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(st.integers(-2, 12) | st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=70))
def test_any_parents(name, parents):
    check([parents], name, "cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("nodes", [32, 33, 256])
def test_the_deepest_and_the_widest(nodes, fused_or_reference, device):
    check([list(range(-1, nodes - 1)), [-1] + [0] * (nodes - 1)], fused_or_reference, device)


def test_choices_and_chains():
    tree = lk.Tree.from_choices([[0, 0], [1], [0], [1, 0], [0, 1], [0, 0, 0]])
    assert tree.parents.tolist() == [-1, 0, 0, 1, 1, 2, 3]
    assert (tree.max_depth, tree.max_children) == (3, 2)
    assert lk.Tree.chain(3).depth.tolist() == [0, 1, 2]
    assert lk.Tree.from_choices([]).parents.tolist() == [-1]
    assert tree.to("meta") is tree.to("meta")


@pytest.mark.parametrize(
    ("paths", "message"),
    [([[1]], "gap"), ([[0], [0, 0, 0]], "gap"), ([[0], [0]], "repeats"), ([[-1]], "at least 0"),
     ([0, 1], "lists of child ranks"), ([[i] for i in range(256)], "256")],
)  # fmt: skip
def test_bad_choices(paths, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lk.Tree.from_choices(paths)
