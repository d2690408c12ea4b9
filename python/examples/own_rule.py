"""An acceptance rule of your own: it takes a draft up to twice as readily as the exact rule.

Run this file, or pass `--rule python/examples/own_rule.py:lenient` to `lantern sweep`.
"""

from torch import Tensor

import lantern_decode as ld
from lantern_decode import demo

LENIENCE = 2.0  # 1 is the exact rule


def lenient(p: Tensor, q: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
    """Judges n drafts. `token` [n] was drawn from `q` [n,V], and the model wants `p` [n,V].

    Returns the chance of accepting each, [n], and the weights that take p's place if it is
    rejected, [n,V].
    """
    ratio = p.gather(1, token[:, None]) / q.gather(1, token[:, None])
    return (LENIENCE * ratio[:, 0]).clamp(max=1), (p - q).clamp(min=0)


if __name__ == "__main__":
    model = ld.load_model(demo.MODEL, vq=demo.VQ)
    decoder = ld.Decoder(model, draft="jacobi", window=8, rule=lenient, cfg_scale=demo.CFG_SCALE)
    for result in decoder.generate([1, 8]):
        print(f"class {result.prompt}: {model.length / result.steps:.2f} tokens a step")
