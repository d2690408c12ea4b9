import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import lantern_kernels as lk
import workload

PARENTS = [*workload.PARENTS, 58]
SHAPES = [(2, 20, 248, 64), (2, 20, 1144, 64), (2, 32, 1024, 128), (2, 32, 2352, 128)]
SHAPES += [(32, 20, 632, 64), (2, 20, 11440, 64)]


def ours(backend, **options):
    def build(tree, prefix, seen, q):
        lengths = torch.full(q.shape[:1], prefix, device=q.device)
        return lambda q, k, v: lk.tree_attention(q, k, v, tree, lengths, backend=backend, **options)

    return build


def sdpa(tree, prefix, seen, q):
    bias = torch.zeros_like(seen, dtype=q.dtype).masked_fill(~seen, -torch.inf)[None, None]

    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, bias)

    return attend


def flex(tree, prefix, seen, q):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()
    mask = create_block_mask(lambda b, h, i, j: seen[i, j], None, None, *seen.shape, q.device)
    return functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)


def flashinfer_plan(seen, q, table, size, layout):
    library = pytest.importorskip("flashinfer")
    batch, heads, nodes, width = q.shape
    slots = seen.shape[1]
    space = torch.empty(2**28, dtype=torch.uint8, device=q.device)
    wrapper = library.BatchPrefillWithPagedKVCacheWrapper(space, layout)
    steps = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    last = torch.full_like(steps[1:], (slots - 1) % size + 1)
    wrapper.plan(
        steps * nodes,
        steps * table.shape[1],
        table.flatten(),
        last,
        heads,
        heads,
        width,
        size,
        custom_mask=seen.flatten().repeat(batch),
        q_data_type=q.dtype,
    )
    return lambda q, k, v: (
        wrapper.run(q.transpose(1, 2).flatten(0, 1), (k, v))
        .unflatten(0, (batch, nodes))
        .transpose(1, 2)
    )


def flashinfer(tree, prefix, seen, q):
    table = torch.arange(len(q), dtype=torch.int32, device=q.device)[:, None]  # a page a request
    return flashinfer_plan(seen, q, table, seen.shape[1], "HND")


def unpaged(cache, table, slots):
    """[pages,size,H,D] as [B,H,slots,D]."""
    return cache[table].flatten(1, 2)[:, :slots].transpose(1, 2)


def ours_paged(backend):
    def build(tree, prefix, seen, q, table, size):
        return ours(backend, page_table=table, layout="NHD")(tree, prefix, seen, q)

    return build


def flashinfer_paged(tree, prefix, seen, q, table, size):
    return flashinfer_plan(seen, q, table, size, "NHD")


def gather_and_sdpa(tree, prefix, seen, q, table, size):
    attend = sdpa(tree, prefix, seen, q)
    return lambda q, *caches: attend(q, *(unpaged(x, table, seen.shape[1]) for x in caches))


DENSE = {name: ours(name) for name in ("cuda", "triton", "cpu", "reference")}
DENSE |= {"SDPA": sdpa, "FlexAttention": flex, "FlashInfer": flashinfer}
PAGED = {name: ours_paged(name) for name in ("cuda", "triton", "cpu")}
PAGED |= {"FlashInfer": flashinfer_paged, "gather and SDPA": gather_and_sdpa}


def problem(shape, method, usable, device):
    """The tree, the prefix, the mask [N,S] and the queries. Skips what `device` does not run."""
    if device.type == "cuda" and method == "cpu":
        pytest.skip("is timed on a machine with no GPU")
    if device.type == "cpu" and not (method == "cpu" or "SDPA" in method):
        pytest.skip("needs a CUDA GPU")
    if method in ("cuda", "triton"):
        usable(method)
    batch, heads, prefix, width = shape
    tree = lk.Tree(PARENTS).to(device)
    q = torch.randn(batch, len(PARENTS), heads, width, device=device, dtype=torch.bfloat16)
    return tree, prefix, F.pad(tree.mask, (prefix, 0), value=True), q.transpose(1, 2)


def rotation(q, *shape):
    """Enough keys and values of this shape to outgrow a GPU's L2."""
    count = max(2, 10**8 // (4 * math.prod(shape))) if q.is_cuda else 2
    return torch.randn(count, 2, *shape, device=q.device, dtype=q.dtype)


def measure(timed, attend, q, seen, caches, dense, title, row):
    """`dense` is the first of `caches` as [2,B,H,S,D]."""
    expected = F.scaled_dot_product_attention(q.float(), *dense.float(), seen)
    torch.testing.assert_close(attend(q, *caches[0]).float(), expected, atol=0.01, rtol=0.01)
    batch, heads, nodes, width = q.shape
    timed(
        [functools.partial(attend, q, *cache) for cache in caches],
        f"{title}: {nodes} nodes, bf16; batch × heads, prefix, head size",
        row.replace("SDPA", "SDPA on cuDNN") if q.is_cuda else row,
        f"{batch}×{heads}, {seen.shape[1] - nodes}, {width}",
        "graph" if q.is_cuda else "eager",
        **({"bytes": dense.nbytes} if row.startswith(("cuda", "triton")) else {}),
    )


@pytest.mark.parametrize("method", DENSE)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attention(shape, method, timed, usable, device):
    tree, prefix, seen, q = problem(shape, method, usable, device)
    caches = rotation(q, *q.shape[:2], seen.shape[1], q.shape[3])
    attend = DENSE[method](tree, prefix, seen, q)
    measure(timed, attend, q, seen, caches, caches[0], "tree_attention", method)


@pytest.mark.parametrize("method", PAGED)
@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("shape", SHAPES[1:5], ids=str)
def test_paged_attention(shape, size, method, timed, usable, device):
    tree, prefix, seen, q = problem(shape, method, usable, device)
    batch, heads, _, width = q.shape
    slots = seen.shape[1]
    pages = batch * math.ceil(slots / size)
    table = torch.randperm(pages, dtype=torch.int32, device=device).view(batch, -1)
    caches = rotation(q, pages, size, heads, width)
    dense = torch.stack([unpaged(cache, table, slots) for cache in caches[0]])
    attend = PAGED[method](tree, prefix, seen, q, table, size)
    title = "tree_attention over shuffled pages"
    row = f"{method}, pages of {size}"
    measure(timed, attend, q, seen, caches, dense, title, row)
