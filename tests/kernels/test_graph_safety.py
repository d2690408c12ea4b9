"""The reference obeys the rules in docs/operations.md, and each check catches a known-bad case."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lantern_kernels as lk
from lantern_kernels.reference import drafts
from support import calls
from support.cases import random_case, results

ALLOWED = set(
    """
    __lshift__ __rshift__ _softmax _to_copy _unsafe_view abs add add_ alias all amax amin any arange
    argmax bitwise_and bitwise_not bitwise_or bitwise_xor cat clamp clamp_min clone constant_pad_nd
    cumsum detach div eq expand floor_divide full gather ge gt index index_copy_ isnan le
    linalg_vector_norm lt max minimum mul mul_ ne neg new_zeros ones permute roll rsub
    scalar_tensor scatter scatter_ select slice sort split sub sum t topk transpose unbind unsqueeze
    view where zeros zeros_like _scaled_dot_product_flash_attention_for_cpu
    exp full_like log ones_like sqrt addmm cos index_put_ mean native_layer_norm pow rsqrt silu sin
    copy_ remainder split_with_sizes stack logical_not masked_fill_ gelu mm
    convolution native_group_norm upsample_nearest2d _unsafe_index
    """.split()  # noqa: SIM905
)
DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool}


class Gaudi(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        assert name in ALLOWED, f"{name} is not allowed"
        assert not (name == "sort" and (kwargs or {}).get("stable")), "a stable sort"
        if name in ("sort", "topk"):
            assert args[0].is_floating_point(), f"{name} of integers"
        assert not (name == "cumsum" and args[0].dtype == torch.bool), "cumsum of bools"
        if name == "index":
            assert all(i is None or i.dtype != torch.bool for i in args[1]), "boolean indexing"
        assert not (op._schema.is_mutable and args[0]._is_view()), "a write to a view"
        result = op(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                assert x.dtype in DTYPES, f"{x.dtype} is not supported"
                assert x.dtype != torch.int64 or torch.equal(x, x.int().long()), "above 32 bits"
        return result


def replay_matches(function, first, later):
    """Traces on `first`, then runs the trace on each of `later` under the allow-list."""
    graph = make_fx(function)(*first)
    for inputs in later:
        with Gaudi():
            found = graph(*inputs)
        torch.testing.assert_close(found, function(*inputs))


@pytest.mark.parametrize("call", calls.INPUTS)
def test_a_trace_is_allowed_and_serves_new_inputs(call):
    later = [calls.inputs(call, seed) for seed in range(1, 12)]
    replay_matches(functools.partial(call, "reference"), calls.inputs(call, 0), later)


@pytest.mark.parametrize("call", calls.INPUTS)
def test_no_host_reads(call):
    found, expected = (
        tree_leaves(call("auto", *calls.inputs(call, 0, on))) for on in ("meta", "cpu")
    )
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]


@pytest.mark.parametrize("seed", range(40))
def test_the_static_path_equals_the_one_that_stops_early(seed, monkeypatch):
    case = random_case(seed, nodes=7)
    expected = results(case.run("reference"))
    monkeypatch.setattr("lantern_kernels.reference.verify._CPU_ENTRIES", 2 * case.logits.shape[2])
    assert results(case.run("reference")) == expected  # two requests at a time
    monkeypatch.setattr("lantern_kernels.reference.verify.may_read", lambda *_, **__: False)
    assert results(case.run("reference")) == expected


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_cpu_evaluates_only_the_rows_that_it_reaches(temperature, monkeypatch):
    rows, guide = [], drafts.guide
    monkeypatch.setattr(
        drafts, "guide", lambda x, *rest: rows.append(x.shape[1]) or guide(x, *rest)
    )
    logits = torch.eye(60)[None, [1] * 60] * 100
    tokens, parents = torch.arange(60)[None], torch.tensor([-1] + [0] * 9 + [2] * 50)
    verdict = lk.verify(logits, tokens, parents, temperature=temperature, backend="reference")
    assert verdict.tolist() == [[1, 1]]
    assert rows == [1, 1]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_memory_does_not_grow_with_the_square_of_the_nodes(device):
    sizes = []

    class Largest(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.extend(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            return result

    logits, tokens = (
        torch.zeros(40, 256, 4, device=device),
        torch.ones(40, 256, device=device).long(),
    )
    with Largest():
        tree = lk.Tree(
            tokens - 1 - (torch.arange(256, device=device) == 0).long(), backend="reference"
        )
        assert lk.verify(logits, tokens, tree, temperature=0, backend="reference").length.shape == (
            40,
        )
    assert max(sizes) <= 2**20  # all the trees' masks would hold 2.6 million


def masked_write(x):
    x = x.clone()
    x[x > 0] = 0
    return x


@pytest.mark.parametrize(
    ("fault", "function"),
    [
        ("not allowed", masked_write),
        ("not allowed", lambda x: x + torch.tensor([1.0, 2, 3])),
        ("not allowed", lambda x: x.nonzero()),
        ("not allowed", lambda x: x.abs().multinomial(1)),
        ("boolean indexing", lambda x: x[x > 0]),
        ("a stable sort", lambda x: x.sort(stable=True).values),
        ("topk of integers", lambda x: x.long().topk(1).values),
        ("cumsum of bools", lambda x: (x > 0).cumsum(0)),
        ("a write to a view", lambda x: (x + 1)[:2].add_(1)),
        ("float64", lambda x: x.double()),
        ("above 32 bits", lambda x: (x != 0).long() << 40),
        ("not close", lambda x: x * float(x.detach().numpy().sum())),  # the trace keeps the number
    ],
)
def test_the_trace_check_catches(fault, function):
    with pytest.raises(AssertionError, match=fault):
        replay_matches(function, [torch.ones(3)], [[torch.tensor([1.0, -2, 5])]])


def test_the_meta_check_catches_a_host_read():
    with pytest.raises((RuntimeError, NotImplementedError)):
        lk.verify(
            torch.zeros(1, 1, 2, device="meta"), torch.zeros(1, 1, device="meta").long()
        ).tolist()
