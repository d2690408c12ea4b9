"""Acceptance rules of your own, which take a draft with probability min(1, ω·p/q).

Run this file, or pass `--rule python/examples/own_rule.py:annealed` to `lantern sweep`.
"""

from torch import Tensor

import lantern_decode as ld
from lantern_decode import demo

LENIENCE = 2.0  # ω; 1 is the exact rule
DECAY = 0.7


def lenient(p: Tensor, q: Tensor, token: Tensor, omega: float = LENIENCE) -> tuple[Tensor, Tensor]:
    """Judges n drafts. `token` [n] was drawn from `q` [n,V], and the model wants `p` [n,V].

    Returns the chance of accepting each, [n], and the weights that take p's place if it is
    rejected, [n,V].
    """
    ratio = p.gather(1, token[:, None]) / q.gather(1, token[:, None])
    return (omega * ratio[:, 0]).clamp(max=1), (p - q).clamp(min=0)


def annealed(p: Tensor, q: Tensor, token: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """Stricter with each level of the tree. A rule that names `depth` gets it, from 1."""
    return lenient(p, q, token, 1 + (LENIENCE - 1) * DECAY ** (depth - 1))


if __name__ == "__main__":
    model = ld.load_model(demo.MODEL, vq=demo.VQ)
    decoder = ld.Decoder(model, draft="jacobi", window=8, rule=annealed, cfg_scale=demo.CFG_SCALE)
    for result in decoder.generate([1, 8]):
        print(f"class {result.prompt}: {model.length / result.steps:.2f} tokens a step")
