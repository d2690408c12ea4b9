"""A model's pass: over a tree and a cache it gives what it gives over whole sequences."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode.models import stack
from lantern_decode.models.base import Context, Shape
from lantern_decode.models.eagle import Eagle
from lantern_decode.models.layers import Block
from lantern_decode.models.llamagen import LlamaGen
from lantern_decode.models.stack import run_blocks
from lantern_kernels.cpu import block
from lantern_kernels.nn import BlockWeights, FusedBlocks, Rotary, Rotation

OWN_DRAFTER = Path(__file__).parents[2] / "python/examples/own_drafter.py"
SHAPE = Shape(layers=2, heads=4, kv_heads=2, head_dim=12, width=20, inner=28)
PARENTS, PATHS = [-1, 0, 0, 1, 2], [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]]


class Stack(nn.Module):
    """Blocks with every option, and transformers' rotation."""

    def __init__(self):
        super().__init__()
        options = {"head_norm": True, "attention_bias": True, "mlp_bias": True}
        self.layers = nn.ModuleList(Block(SHAPE, 1e-5, **options) for _ in range(SHAPE.layers))
        self.norm, self.rotary = nn.RMSNorm(SHAPE.width, 1e-5), Rotary(torch.rand(6), 1.1)

    def forward(self, x, context):
        return run_blocks(self.layers, self.norm, x, self.rotary, context)


class Drafter(Eagle):
    def __init__(self):
        super().__init__(SHAPE, 5)
        self.rotary = Rotary(torch.rand(6), grid=3)

    def forward(self, x, context):
        return self.run(torch.cat([x, -x], -1), self.rotary, context)


def llamagen(**conditioning):
    return LlamaGen(SHAPE, 7, 3, **(conditioning or {"labels": 2}))


def build(kind, dtype=torch.float32):
    torch.manual_seed(0)
    model = kind().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)  # no two norms alike
    return model.to(dtype)


@torch.no_grad()
def tree_pass(model, last=5):
    """The inputs, the context of whole sequences, and the states of a tree's `last` nodes."""
    x = torch.randn(2, 9, SHAPE.width, generator=torch.Generator().manual_seed(1))
    x, start, shift = x.to(next(model.parameters())), torch.tensor([0, 2]), torch.tensor([-2, 3])
    cache = x.new_full((2, SHAPE.layers, 2, SHAPE.kv_heads, 11, SHAPE.head_dim), torch.nan)
    context = Context(start, shift, cache.movedim(0, 2))
    model(x[:, :4], context)
    root = torch.tensor([4, 4])
    if last < 5:
        model(x[:, 4:-last], context._replace(tree=lk.Tree(PARENTS[:-last]), root=root))
    states = model(x[:, -last:], context._replace(tree=lk.Tree(PARENTS), root=root))
    return x, Context(start, shift), states


@pytest.fixture
def whole_blocks(monkeypatch):
    """A list that gets the blocks that run in one call."""
    calls = []
    run = block.blocks
    monkeypatch.setattr(block, "blocks", lambda *args: calls.extend(args[1]) or run(*args))
    return calls


@pytest.mark.parametrize("last", [5, 2])
@pytest.mark.parametrize("kind", [llamagen, Stack, Drafter])
def test_a_node_has_the_state_of_its_path(kind, last):
    model = build(kind)
    x, context, states = tree_pass(model, last)
    for node in range(5 - last, 5):
        sequence = torch.cat([x[:, :4], x[:, 4:][:, PATHS[node]]], 1)
        expected = copy.deepcopy(model).double()(sequence.double(), context)[:, -1]
        torch.testing.assert_close(states[:, node - 5].double(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [llamagen, Stack, Drafter])
def test_a_whole_block_has_the_bits_of_its_operations(kind, dtype, whole_blocks):
    model, seen = build(kind, dtype), []
    whole = tree_pass(model)[2]
    assert len(whole_blocks) == len(model.layers)
    for layer in model.layers:  # a hook must run, so its block goes an operation at a time
        layer.down.register_forward_hook(lambda *_: seen.append(1))
    assert torch.equal(tree_pass(model)[2], whole)
    assert len(whole_blocks) == len(model.layers) and len(seen) == 2 * len(model.layers)


class Doubled(nn.Module):
    """Like a LoRA layer, it shows its base's weight and computes something else."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias

    def forward(self, x):
        return 2 * self.base(x)


def test_weights_may_change_after_use():
    def wrap(layer):
        layer.down = Doubled(layer.down)

    def transpose(layer):
        layer.down.weight.data = (2 * layer.down.weight).T.contiguous().T

    expected = build(llamagen)
    expected.layers[1].down.weight *= 2
    expected = tree_pass(expected)[2]
    for change in (lambda layer: layer.down.weight.data.mul_(2), wrap, transpose):
        model = build(llamagen)
        assert not torch.allclose(tree_pass(model)[2], expected, atol=1e-3)
        change(model.layers[1])
        torch.testing.assert_close(tree_pass(model)[2], expected)


def test_weights_of_the_wrong_shape_are_refused():
    context = Context(*torch.zeros(2, 1).long(), torch.zeros(2, 2, 1, 2, 3, 12), lk.Tree([-1]))
    context = context._replace(root=context.start)
    for name, _ in build(Stack).layers[1].named_parameters():
        model = build(Stack)
        weight = model.layers[1].get_parameter(name)
        weight.data = weight.data[1:]
        with torch.no_grad(), pytest.raises(ValueError, match="do not fit"):
            model(torch.ones(1, 1, 20), context)


@pytest.mark.parametrize("change", [Tensor.bfloat16, lambda x: x[..., :1].expand_as(x)])
@torch.no_grad()
def test_fused_blocks_see_a_write_and_refuse_another_layout(change):
    gain = torch.ones(4)
    products = [(torch.randn(shape), None) for shape in ((12, 4), (4, 4), (6, 4), (4, 3))]
    fused = FusedBlocks([BlockWeights(gain, gain, *products, 1e-5)])
    x = torch.randn(1, 1, 4)
    zero = torch.tensor([0])
    tree = lk.Tree.chain(1)
    rotation = Rotation(Rotary(torch.ones(2)), zero, zero, tree.depth)

    def run():
        return fused.run(x, rotation, torch.empty(1, 2, 1, 1, 1, 4), tree, zero)[1]

    before = run()
    down = products[3][0].mul_(2)
    assert before.all() and torch.equal(run(), 2 * before)
    for weight in (gain, down):
        original = weight.data
        weight.data = change(original)
        with pytest.raises(ValueError, match="do not fit"):
            run()
        weight.data = original


@pytest.fixture
def look_ups(monkeypatch):
    """A list that grows whenever a pass looks up its model's weights."""
    calls = []
    fuse = stack._fuse
    monkeypatch.setattr(stack, "_fuse", lambda blocks: calls.append(blocks) or fuse(blocks))
    return calls


def test_steps_in_a_row_look_up_the_weights_once(look_ups):
    model = build(llamagen).eval()
    seen = []
    images = ld.Decoder(model, draft="none").stream([0, 1], batch_size=1)
    assert next(images).steps == 9 and len(look_ups) == 1
    model.layers[1].down.register_forward_hook(lambda *_: seen.append(1))
    next(images)
    assert len(seen) >= 8


def own_rule(p, q, token):
    return torch.zeros(len(p)), p


@pytest.mark.parametrize("own", ["draft", "rule", "hook"])
def test_a_users_code_may_swap_weights_in_any_step(own, look_ups):
    model = build(llamagen).eval()
    options = {"draft": "none"}
    if own == "draft":
        options = {"draft": runpy.run_path(str(OWN_DRAFTER))["SecondLook"](model)}
    elif own == "rule":
        options = {"draft": "jacobi", "nodes": 2, "rule": own_rule}
    else:
        model.register_forward_pre_hook(lambda *_: None)
    (result,) = ld.Decoder(model, **options).generate([0])
    assert len(look_ups) == result.steps - 1  # the prefill is not fused


def test_a_model_survives_copies_and_moves():
    model = build(llamagen)
    with torch.inference_mode():
        expected = tree_pass(model)[2]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(tree_pass(other)[2], expected)
    assert torch.equal(copy.deepcopy(model).bfloat16().rotary.rates, model.rotary.rates)

    tokens, weights = torch.ones(2, 3).long(), copy.deepcopy(model.state_dict())
    assert model.to("meta").states(model.condition([1]), tokens.to("meta")).shape == (2, 4, 20)
    model.load_state_dict(weights, assign=True)
    assert torch.equal(tree_pass(model)[2], expected)
    model.requires_grad_().states(model.condition([1]), tokens)[..., 0].sum().backward()
    assert all(weight.grad.any() for weight in model.layers.parameters())


def test_a_negative_caption_takes_the_null_ones_row_with_its_own_padding():
    model = build(lambda: llamagen(caption=(6, 5)))
    fox, owl, blur = torch.randn(2, 5), torch.randn(3, 5), torch.randn(5, 5)
    found = model.condition([fox, owl], [blur, None])
    assert found.start.tolist() == [4, 3, 1, 3]
    expected = model.condition([fox, owl, blur]).rows(torch.tensor([0, 1, 2, 4]))
    torch.testing.assert_close(found, expected)
    with pytest.raises(ValueError, match="a caption must be"):
        model.condition([fox], [torch.randn(7, 5)])
    with pytest.raises(ValueError, match="2 negatives for 1 prompts"):
        model.condition([fox], [blur, blur])
    with pytest.raises(ValueError, match="class label, so it has no negative prompt"):
        llamagen().condition([1], ["blurry"])
