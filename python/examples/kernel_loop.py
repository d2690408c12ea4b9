"""A whole speculative decoder on the kernels, for a text model that knows nothing of them.

python python/examples/kernel_loop.py ["a prompt"] [--model HuggingFaceTB/SmolLM2-135M-Instruct]

The drafter is a table of the tokens that the model last liked best after each token. The output is
checked against transformers' own greedy text.
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import lantern_kernels as lk

# Each draft is a path of ranks: [0, 1] is the second best token after the best one.
PATHS = [[0], [1], [2], [0, 0], [0, 1], [1, 0], [0, 0, 0], [0, 0, 0, 0]]
TREE = lk.Tree.from_choices(PATHS)  # the root, then PATHS by (depth, path), as they are listed
NODES = 1 + len(PATHS)


def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any) -> Any:
    """One layer's attention. Node n's key and value go in slot `prefix` + n."""
    cache, tree, prefix = given["step"]
    keys, values = cache[module.layer_idx]
    keys[:, :, prefix : prefix + k.shape[2]] = k
    values[:, :, prefix : prefix + v.shape[2]] = v
    out = lk.tree_attention(q, keys, values, tree, prefix, scale=given.get("scaling"))
    return out.transpose(1, 2), None


@torch.no_grad()
def generate(model: Any, prompt: list[int], count: int, stop: int) -> tuple[list[int], int]:
    """Greedy decoding of `count` more tokens, or up to `stop`. Also returns the steps taken."""
    config = model.config
    device = model.device
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    shape = config.num_hidden_layers, 2, 1, heads, len(prompt) + count + NODES, width
    cache = torch.empty(shape, dtype=model.dtype, device=device)
    followers: dict[int, list[int]] = {}

    def forward(tokens: list[int], tree: lk.Tree, prefix: int) -> Tensor:
        """Logits [1,N,V] for a tree that follows `prefix` cached tokens."""
        positions = prefix + tree.depth.to(device)  # siblings share a position
        ids = torch.tensor([tokens], device=device)
        step = (cache, tree, prefix)
        logits = model(ids, position_ids=positions[None], use_cache=False, step=step).logits
        followers.update(zip(tokens, logits[0].topk(3).indices.tolist(), strict=True))
        return logits

    # Prefill, as chains of at most 256 nodes. The prompt's last token is the first root.
    for prefix in range(0, len(prompt) - 1, 256):
        chain = prompt[:-1][prefix : prefix + 256]
        forward(chain, lk.Tree.chain(len(chain)), prefix)

    new: list[int] = []
    steps = 0
    while len(new) < count and stop not in new:
        tokens = (prompt + new)[-1:]
        prefix = len(prompt + new) - 1
        for parent, path in zip(TREE.parents[1:].tolist(), PATHS, strict=True):
            tokens.append(followers.get(tokens[parent], [0, 1, 2])[path[-1]])

        logits = forward(tokens, TREE, prefix)
        verdict = lk.verify(logits, torch.tensor([tokens], device=device), TREE, temperature=0)
        lk.compact_cache(cache, verdict.nodes, prefix)  # the accepted path joins the prefix

        new = new + verdict.tolist()[0]
        steps = steps + 1
    return new[: new.index(stop) + 1 if stop in new else None][:count], steps


def main() -> None:
    parser = argparse.ArgumentParser(description="Speculative greedy decoding of a text model.")
    parser.add_argument("prompt", nargs="?", default="The lamp turns, the ship turns, the lamp")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 or a Llama")
    parser.add_argument("--tokens", type=int, default=40)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    inputs = tokenizer(args.prompt or tokenizer.bos_token, return_tensors="pt").to(device)
    prompt = inputs.input_ids[0].tolist()
    stop = tokenizer.eos_token_id
    room = model.config.max_position_embeddings - len(prompt) - len(PATHS[-1])
    if not 1 <= args.tokens <= room:
        parser.error(f"--tokens must be at least 1, and this prompt leaves room for {max(room, 0)}")
    expected = model.generate(
        **inputs, max_new_tokens=args.tokens, do_sample=False, eos_token_id=stop, pad_token_id=stop
    )

    AttentionInterface.register("tree", attend)
    model.set_attn_implementation("tree")
    new, steps = generate(model, prompt, args.tokens, stop)
    print(tokenizer.decode(prompt + new))
    print(f"{len(new)} tokens in {steps} steps")
    if prompt + new != expected[0].tolist():
        raise SystemExit("this differs from transformers' own greedy output")
    print("the same as transformers' own greedy output")


if __name__ == "__main__":
    main()
