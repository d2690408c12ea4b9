import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import lantern_kernels as lk
import workload

PARENTS = [*workload.PARENTS, 58]
SHAPES = [(2, 20, 248, 64), (2, 20, 1144, 64), (2, 32, 1024, 128), (2, 32, 2352, 128)]
SHAPES += [(32, 20, 632, 64), (2, 20, 11440, 64)]


def ours(backend):
    def build(tree, prefix, seen, q):
        lengths = torch.full(q.shape[:1], prefix, device=q.device)
        return lambda q, k, v: lk.tree_attention(q, k, v, tree, lengths, backend=backend)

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


def flashinfer(tree, prefix, seen, q):
    library = pytest.importorskip("flashinfer")
    (batch, heads, nodes, width), slots = q.shape, seen.shape[1]
    space = torch.empty(2**28, dtype=torch.uint8, device=q.device)
    wrapper = library.BatchPrefillWithPagedKVCacheWrapper(space, "HND")  # a page a request
    steps = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    wrapper.plan(
        steps * nodes, steps, steps[:-1], torch.full_like(steps[1:], slots), heads, heads, width,
        slots, custom_mask=seen.flatten().repeat(batch), q_data_type=q.dtype,
    )  # fmt: skip
    return lambda q, k, v: (
        wrapper.run(q.transpose(1, 2).flatten(0, 1), (k, v))
        .unflatten(0, (batch, nodes))
        .transpose(1, 2)
    )


METHODS = {"triton": ours("triton"), "reference": ours("reference"), "SDPA": sdpa}
METHODS |= {"FlexAttention": flex, "FlashInfer": flashinfer}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attention(shape, method, timed, device):
    on_gpu = device.type == "cuda"
    if not on_gpu and method not in ("reference", "SDPA"):
        pytest.skip("needs a CUDA GPU")
    (batch, heads, prefix, width), nodes = shape, len(PARENTS)
    tree, like = lk.Tree(PARENTS).to(device), {"device": device, "dtype": torch.bfloat16}
    seen = F.pad(tree.mask, (prefix, 0), value=True)
    q = torch.randn(batch, nodes, heads, width, **like).transpose(1, 2)
    size = 4 * batch * heads * (prefix + nodes) * width
    caches = torch.randn(max(2, 10**8 // size), 2, batch, heads, prefix + nodes, width, **like)
    attend = METHODS[method](tree, prefix, seen, q)
    expected = F.scaled_dot_product_attention(q.float(), *caches[0].float(), seen)
    torch.testing.assert_close(attend(q, *caches[0]).float(), expected, atol=0.01, rtol=0.01)
    timed(
        [functools.partial(attend, q, *cache) for cache in caches],
        "tree_attention: 60 nodes, bf16; batch × heads, prefix, head size",
        "SDPA on cuDNN" if on_gpu and method == "SDPA" else method,
        f"{batch}×{heads}, {prefix}, {width}",
        "graph" if on_gpu else "eager",
        **({"bytes": size} if method == "triton" else {}),
    )
