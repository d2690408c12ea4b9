"""How far each dtype moves a real model's next-token distribution, on a CPU.

SmolLM2 is a Llama whose activations have outliers, which are the hard case for int16: a row has one
scale. The truth is transformers' own pass in fp32, over text that it sampled.
"""

import pytest
import torch
from torch import nn

from lantern_decode.models import products
from lantern_decode.models.base import Context, Shape
from lantern_decode.models.layers import TRANSFORMERS_KEYS, Block, place
from lantern_decode.models.stack import run_blocks
from lantern_decode.models.weights import weightless
from lantern_kernels.nn import Rotary

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Describe a harbor at dawn.",
    "Write quicksort in C.",
    "Why is the sky blue?",
    "17 × 23?",
]
TOKENS = 64  # sampled after each
DTYPES = {
    "int16": torch.int16,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


def our_logits(theirs, ids, start, dtype):
    config = theirs.config
    heads = config.num_attention_heads
    width = config.hidden_size
    layers = config.num_hidden_layers
    inner = config.intermediate_size
    shape = Shape(layers, heads, config.num_key_value_heads, width // heads, width, inner)
    with weightless():
        model = nn.Module()
        model.embed_tokens = nn.Embedding(config.vocab_size, width)
        model.layers = nn.ModuleList(Block(shape, config.rms_norm_eps) for _ in range(layers))
        model.norm = nn.RMSNorm(width, config.rms_norm_eps)
        model.output = products.Head(width, config.vocab_size, bias=False)
    weights = theirs.model.state_dict() | {"output.weight": theirs.lm_head.weight}
    place(model, weights, ids.device, dtype, TRANSFORMERS_KEYS)
    rotary = Rotary(theirs.model.rotary_emb.inv_freq)
    x = model.embed_tokens(ids)
    states = run_blocks(model.layers, model.norm, x, rotary, Context(start, -start))
    return model.output(states[:, -TOKENS:])


@torch.no_grad()
def test_smollm2(record, usable):
    usable("cpu")
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
        theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME).float()
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    output = {"output_logits": True, "return_dict_in_generate": True}
    sampled = theirs.generate(**inputs, do_sample=True, **lengths, **output)
    truth = torch.stack(sampled.logits, 1).softmax(-1)
    start = (inputs["attention_mask"] == 0).sum(1)

    table = "SmolLM2-135M-Instruct: total variation from transformers in fp32"
    for name, dtype in DTYPES.items():
        found = our_logits(theirs, sampled.sequences[:, :-1], start, dtype).softmax(-1)
        distance = (found - truth).abs().sum(-1).flatten() / 2
        error = distance.std() / len(distance) ** 0.5
        record(table, name, "mean", distance.mean(), error, "total variation")
        record(table, name, "largest", distance.max(), None, "total variation")
