"""A packed model: its bits in any tree and batch, its head, and its life as a PyTorch module."""

import copy
import pickle
import random
import weakref

import pytest
import torch
from torch import nn

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode.errors import BadValue
from lantern_decode.models import products
from lantern_decode.models.base import Context, Shape
from lantern_decode.models.llamagen import LlamaGen
from lantern_decode.models.loading import pick_dtype
from lantern_kernels.dispatch import backends

DTYPES = [torch.int16, torch.float32, torch.bfloat16, torch.float16]
SHAPE = Shape(layers=2, heads=6, kv_heads=2, head_dim=20, width=52, inner=77)
CPU = torch.device("cpu")
TOKENS = torch.arange(10).view(2, 5)


def build(dtype, **conditioning):
    torch.manual_seed(0)
    model = LlamaGen(SHAPE, 45, 20, **(conditioning or {"labels": 3}))
    model.eval().requires_grad_(False).to(products.activation_dtype(dtype))
    products.pack(model, dtype)
    return model


def logits_of(model):
    return model.head(model.states(model.condition([1]), TOKENS), None)


@pytest.fixture
def three_threads():
    """Starts with one thread, and gives a function that goes to three."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield lambda: torch.set_num_threads(3)
    torch.set_num_threads(before)


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


@torch.no_grad()
def plain_decoding(model, caption, tokens):
    """The conditional logits after each of `tokens`: one row, no padding, a token a step."""
    prefix = model.condition([caption])
    embeds = prefix.embeds[:1, -len(caption) :]
    cache = embeds.new_empty(SHAPE.layers, 2, 1, SHAPE.kv_heads, 400, SHAPE.head_dim)
    context = Context(torch.tensor([0]), torch.tensor([-len(caption)]), cache, lk.Tree.chain(1))
    x = torch.cat([embeds, model.embed(torch.tensor([tokens]))], 1)
    for slot in range(x.shape[1]):
        states = model(x[:, slot : slot + 1], context._replace(root=torch.tensor([slot])))
    return model.head(states, None)[0, 0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("nodes", "kept"), [(2, 0), (9, 25), (40, 20), (3, 290)])
@torch.no_grad()
def test_logits_have_plain_decodings_bits(dtype, nodes, kept, three_threads):
    """In a tree, in a padded batch, on more threads, and after one pass over the prompt."""
    rng = random.Random(nodes)
    model = build(dtype, caption=(9, 13))
    assert model.batch_invariant
    captions = [torch.randn(length, 13) for length in (4, 9, 1)]
    trees = [[-1, *(rng.randrange(max(0, n - 4), n) for n in range(1, nodes))] for _ in range(6)]
    before = torch.randint(45, (6, kept))
    drafts = torch.randint(45, (6, nodes))
    expected = {}
    for row in range(1 if kept > 100 else 3):
        node = rng.randrange(nodes // 2, nodes)
        tokens = before[row].tolist() + drafts[row, path_to(node, trees[row])].tolist()
        expected[row, node] = plain_decoding(model, captions[row], tokens)

    three_threads()
    prefix = model.condition(captions)
    cache = prefix.embeds.new_empty(SHAPE.layers, 2, 6, SHAPE.kv_heads, 400, SHAPE.head_dim)
    context = Context(prefix.start, prefix.shift, cache)
    model(torch.cat([prefix.embeds, model.embed(before)], 1), context)
    context = context._replace(tree=lk.Tree(trees), root=torch.full((6,), 9 + kept))
    logits = model.head(model(model.embed(drafts), context), None)
    assert logits.dtype == torch.float32
    for place, plain in expected.items():
        assert torch.equal(logits[place], plain)


@pytest.mark.parametrize("dtype", [torch.int16, torch.bfloat16])
def test_a_seed_gives_one_image_at_any_size_and_batch(dtype):
    model = ld.load_model("demo", device="cpu", dtype=dtype)
    plain = ld.Decoder(model, nodes=1, log_probs=True).generate([3, 8], seed=1, batch_size=1)
    drafted = ld.Decoder(model, nodes=12, log_probs=True).generate([3, 8], seed=1, batch_size=2)
    assert [r.tokens for r in drafted] == [r.tokens for r in plain]
    assert [r.log_probs for r in drafted] == [r.log_probs for r in plain]


def test_only_our_own_code_on_a_cpu_is_called_invariant():
    class Mine(LlamaGen):
        pass

    hooked = build(torch.int16)
    hooked.layers[1].down.register_forward_hook(lambda *_: None)
    wrapped = build(torch.int16)
    wrapped.output = nn.Sequential(wrapped.output, nn.Tanh())
    others = [build(torch.float32).double(), build(torch.float32).to("meta")]
    for model in (hooked, wrapped, Mine(SHAPE, 5, 2, labels=1), *others):
        assert not model.batch_invariant


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", ["packed", "unpacked", "with a gradient", "under autocast"])
def test_a_head_keeps_its_fp32_sums(dtype, way):
    torch.manual_seed(0)
    head = products.Head(70, 50).requires_grad_(False).to(dtype)
    x = torch.randn(3, 70).to(dtype)
    exact = x.double() @ head.weight.double().T + head.bias.double()
    if way == "packed":
        head.pack(dtype)
    with torch.autocast("cpu", enabled=way == "under autocast"):
        logits = head(x.requires_grad_(way in ("with a gradient", "under autocast")))
    assert logits.dtype == torch.float32
    torch.testing.assert_close(logits.double(), exact, rtol=0, atol=1e-6)


def test_int16_is_near_fp32_and_holds_the_weights_once():
    model = build(torch.float32).train()
    expected = logits_of(model)
    originals = [weakref.ref(model.output.weight), weakref.ref(model.layers[0].qkv.weight)]
    products.pack(model, torch.int16)
    assert [reference() for reference in originals] == [None, None]
    assert (model.dtype, model.weight_dtype) == (torch.float32, torch.int16)
    assert 0 < (logits_of(model) - expected).abs().max() < 5e-4


@pytest.mark.parametrize("dtype", [torch.int16, torch.bfloat16])
def test_copies_and_idle_moves_keep_the_bits(dtype):
    model = build(dtype)
    expected = logits_of(model)
    others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    others.append(copy.deepcopy(model).to("cpu", model.dtype, memory_format=torch.channels_last))
    others.append(copy.deepcopy(model))
    others[-1].load_state_dict({}, strict=False)
    for other in others:
        assert other.weight_dtype == dtype
        assert torch.equal(logits_of(other), expected)


def test_another_dtype_is_packed_again():
    moved = build(torch.float32).bfloat16()
    assert moved.output.panels.dtype == torch.bfloat16
    assert torch.equal(logits_of(moved), logits_of(build(torch.bfloat16)))
    wide = build(torch.int16).double()
    assert wide.output.weight.dtype == wide.weight_dtype == torch.float64
    torch.testing.assert_close(
        logits_of(wide).float(), logits_of(build(torch.int16)), atol=5e-4, rtol=0
    )


def test_a_state_dict_is_an_unpacked_models():
    state = build(torch.float32).train().state_dict()
    model = build(torch.int16)
    torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=2e-5)
    expected = logits_of(model)
    state["output.weight"] *= -2
    model.load_state_dict(state)
    assert model.weight_dtype == torch.int16
    assert torch.equal(logits_of(model), -2 * expected)


def test_no_change_to_a_weight_is_lost():
    model = build(torch.int16)
    with pytest.raises(AttributeError, match=r"packed.*train\(\)"):
        model.output.weight.zero_()
    model.output.weight = nn.Parameter(torch.zeros(45, SHAPE.width))
    assert not logits_of(model).any()

    model = build(torch.int16).train().requires_grad_()
    logits_of(model).square().sum().backward()
    assert model.weight_dtype == torch.float32
    assert model.layers[0].qkv.weight.grad.any()


def test_int16_is_refused_where_it_cannot_run(monkeypatch):
    with pytest.raises(BadValue, match="int16 is for a CPU"):
        pick_dtype(torch.int16, torch.device("cuda"))
    monkeypatch.setattr(products.platform, "machine", lambda: "x86_64")
    assert products.default_dtype(CPU) == torch.int16
    monkeypatch.setattr(backends, "why_not", lambda *_: "it was not built")
    assert products.default_dtype(CPU) == torch.float32
    with pytest.raises(BadValue, match="needs the CPU extension"):
        ld.load_model("demo", device="cpu", dtype=torch.int16)
