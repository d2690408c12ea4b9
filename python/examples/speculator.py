"""Speculative decoding around a model that knows nothing of it. Writes speculator.png.

`GPT` is ordinary PyTorch: a pass over some tokens, and a cache that it writes from `start`.
"""

import torch

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode.demo.gpt import GPT

LABEL = 7  # a sneaker


def sample(model: GPT, nodes: int) -> lk.Speculator:
    cond, uncond = model.prefill([LABEL])
    spec = lk.Speculator(
        cond, uncond_logits=uncond, length=64, row=8, seeds=[0], nodes=nodes, cfg_scale=2.0
    )
    for step in spec:
        cond, uncond = model(step.tokens, step.start)
        spec.accept(cond, uncond_logits=uncond)
    return spec


def audit(model: GPT, spec: lk.Speculator) -> None:
    """A wrong mask or cache gives a wrong image and no error, so check a new loop once."""
    model.prefill([LABEL])
    cond, uncond = model(spec.tokens[:, :-1], 0)
    spec.audit(cond, uncond_logits=uncond)


if __name__ == "__main__":
    model = GPT()
    plain = sample(model, nodes=1)
    fast = sample(model, nodes=16)
    audit(model, fast)
    same = torch.equal(fast.tokens, plain.tokens)
    print(f"{fast.steps} passes in place of {plain.steps}; the same tokens: {same}")

    # Any VQGAN turns the tokens into pixels. The demo model's is in the decoder's package.
    request = ld.Request(LABEL, prefix=fast.tokens[0])
    ld.Decoder(ld.load_model("demo")).generate([request])[0].image.save("speculator.png")
