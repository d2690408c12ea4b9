"""A text decoder that knows nothing of images: distilgpt2 drafts for gpt2, and `verify` judges.

python python/examples/gpt2_speculative.py "The lighthouse keeper"
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import lantern_kernels as lk

DRAFTS = 4


def score(model: Any, cache: Any, ids: list[int]) -> torch.Tensor:
    """Logits [1,n,V] for the last n of `ids`: those that `cache` does not hold yet."""
    new = torch.tensor([ids[cache.get_seq_length() :]], device=model.device)
    return model(new, past_key_values=cache).logits


@torch.no_grad()
def generate(target: Any, drafter: Any, ids: list[int], count: int) -> tuple[list[int], int]:
    """Greedy decoding of up to `count` more tokens. Also returns the target's forward passes."""
    caches, start, steps = (DynamicCache(), DynamicCache()), len(ids), 0
    stop = target.config.eos_token_id
    while len(ids) < start + count and stop not in ids[start:]:
        draft = list(ids)
        for _ in range(DRAFTS):
            draft.append(int(score(drafter, caches[1], draft)[0, -1].argmax()))
        logits = score(target, caches[0], draft)[:, -1 - DRAFTS :]
        chain = torch.tensor([draft[-1 - DRAFTS :]], device=target.device)  # the root, then drafts

        ids, steps = ids + lk.verify(logits, chain, temperature=0).tolist()[0], steps + 1

        for cache in caches:  # forget the rejected drafts
            if (extra := cache.get_seq_length() - len(ids) + 1) > 0:
                cache.crop(-extra)
    end = ids.index(stop, start) + 1 if stop in ids[start:] else len(ids)
    return ids[: min(end, start + count)], steps


def main() -> None:
    parser = argparse.ArgumentParser(description="Speculative greedy decoding of gpt2.")
    parser.add_argument("prompt", nargs="?", default="The lighthouse keeper")
    parser.add_argument("--tokens", type=int, default=40)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    names = "openai-community/gpt2", "distilbert/distilgpt2"
    target, drafter = (AutoModelForCausalLM.from_pretrained(name).to(device) for name in names)
    tokenizer = AutoTokenizer.from_pretrained(names[0])
    inputs = tokenizer(args.prompt or tokenizer.bos_token, return_tensors="pt").to(device)
    prompt = inputs.input_ids[0].tolist()

    ids, steps = generate(target, drafter, prompt, args.tokens)
    print(tokenizer.decode(ids))
    print(f"{len(ids) - len(prompt)} tokens in {steps} passes of gpt2")
    if ids != target.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)[0].tolist():
        raise SystemExit("this differs from transformers' own greedy output")
    print("the same as transformers' own greedy output")


if __name__ == "__main__":
    main()
