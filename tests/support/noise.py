"""Shared noise in float64, with a generator and logarithms that are not the package's."""

import numpy as np

from .oracle import Oracle


def _threefry(k0, k1, x0, x1):
    words = [np.atleast_1d(x).astype(np.uint32) for x in (k0, k1, x0, x1)]
    keys = [*words[:2], words[0] ^ words[1] ^ 0x1BD11BDA]
    x0 = words[2] + keys[0]
    x1 = words[3] + keys[1]
    for turn, by in enumerate(([13, 15, 26, 6, 17, 29, 16, 24] * 3)[:20], 1):
        x0 = x0 + x1
        x1 = (x1 << by | x1 >> 32 - by) ^ x0
        if turn % 4 == 0:
            x0 = x0 + keys[turn // 4 % 3]
            x1 = x1 + keys[(turn // 4 + 1) % 3] + turn // 4
    return x0, x1


def from_bits(high, low):
    v = (high >> 8) * 2.0**-24 + (low >> 8 | 1) * 2.0**-48
    v = np.minimum(v.astype(np.float32), 1 - 2.0**-24).astype(np.float64)
    return -np.log(-np.log1p(-v))


def gumbel(seed, position, vocabulary):
    key = _threefry(seed, seed >> 32, position, position >> 32)
    return from_bits(*_threefry(*key, np.arange(vocabulary), 1))


class NoisyOracle(Oracle):
    """For one request. A walk advances `position`."""

    seed = position = 0

    def best(self, z, position, k):
        """k tokens and their scores."""
        scores = z - z.max()
        if self.temperature:
            scores = scores / self.temperature + gumbel(self.seed, position, len(z))
            scores[self.distribution(z) == 0] = -np.inf
        scores = np.concatenate([scores, [-np.inf] * (k + 1)])
        order = np.argsort(-scores, kind="stable")[: k + 1]
        ranked = scores[order][scores[order] > -np.inf]
        if self.temperature and len(ranked) > 1:
            self.note(np.min(-np.diff(ranked) / (1 + np.abs(ranked[1:]) / 10)), 0)
        return np.where(scores[order] > -np.inf, order, -1)[:k].tolist(), scores[order[:k]].tolist()

    def sample_node(self, z, q, children, tokens, uniforms):
        (token,), _ = self.best(z, self.position, 1)
        self.position += 1
        return next((n for n in children if tokens[n] == token), None), False, token
