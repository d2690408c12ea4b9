"""docs/verify.md as a plain float64 loop over one request. It shares no code with the package."""

import numpy as np

OK, BAD_PARAMETER, BAD_TREE, BAD_TOKEN, BAD_LOGITS = range(5)


class Unsound(Exception):
    pass


class Oracle:
    """`margin` ends as the closest call that it made: fp32 may differ where that is tiny."""

    def __init__(
        self,
        rule="exact",
        value=0.0,
        neighbors=None,
        offset=0,
        cfg_scale=1.0,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        token_range=None,
    ):
        self.rule = rule
        self.value = value
        self.neighbors = neighbors
        self.offset = offset
        self.cfg_scale = cfg_scale
        self.temperature = temperature
        self.top_k = top_k
        self.top_p = top_p
        self.token_range = token_range
        self.margin = np.inf
        self.spent = []  # BoundedTV's, for each node judged

    def note(self, a, b, scale=1.0):
        self.margin = min(self.margin, abs(a - b) / scale)

    def guided(self, cond, uncond):
        """z. Hard masks must be -inf already. Also sets `barred`: the tokens that may not pool."""
        lo, hi = self.token_range or (0, len(cond))
        z = np.full(len(cond), -np.inf)
        cond = cond[lo:hi]
        other = cond if uncond is None else uncond[lo:hi]
        kept = (cond > -np.inf) & (other > -np.inf)
        if not ((cond < np.inf).all() and (other < np.inf).all() and kept.any()):
            raise Unsound
        z[lo:hi][kept] = other[kept] + self.cfg_scale * (cond[kept] - other[kept])
        self.barred = z < z.max() - 1000
        for row in () if uncond is None else (cond, other):
            self.barred[lo:hi] |= row < min(row.max(), 0) - 1000
        return z

    def distribution(self, z):
        p = np.exp((z - z.max()) / (self.temperature or 1))
        if self.temperature == 0:
            return p / p.sum()
        if 0 < self.top_k < len(z):
            p[z < np.sort(z)[-self.top_k]] = 0
        p /= p.sum()
        if self.top_p < 1:
            levels, level_of = np.unique(-z, return_inverse=True)
            masses = np.bincount(level_of, p, len(levels))
            likelier = np.cumsum(masses) - masses
            self.note(np.abs(likelier - self.top_p).min(), 0, 0.1)
            p[likelier[level_of] >= self.top_p] = 0
        return p / p.sum()

    def pool(self, r, x, budget):
        """The pooled tokens that exist, their mass, and the prefix's length."""
        members = []
        mass = 0.0
        count = 0
        if self.rule == "exact" or not 0 <= x - self.offset < len(self.neighbors):
            return members, mass, count
        for entry in self.neighbors[x - self.offset]:
            y = int(entry) + self.offset
            if entry >= 0 and y < len(r) and y != x:
                if r[y] > 0:
                    self.note(mass + r[y], budget, mass + r[y])
                if mass + r[y] > budget:
                    break
                members.append(y)
                mass += r[y]
            count += 1
        return members, mass, count

    def budget(self, own, d=1.0, spent=0.0, reach=1.0):
        if self.rule == "lantern++":
            return (self.value - 1) * own
        return d * max(self.value - spent, 0) / reach if self.rule == "bounded" else self.value

    def sample_node(self, z, q, children, tokens, uniforms):
        """(child, needed pooling, None), or (None, False, fresh token)."""
        r = self.distribution(z)
        reach = 1.0
        spent = 0.0
        tried = []
        accepted = None
        for child in children:
            x = tokens[child]
            u = uniforms[child]
            if x in tried or (q is not None and q[x] == 0):
                continue
            d = np.eye(1, len(r), x)[0] if q is None else q.copy()
            d[tried] = 0
            d /= d.sum()
            tried.append(x)
            members = []
            mass = 0.0
            if not self.barred[x]:
                members, mass, _ = self.pool(r, x, self.budget(r[x], d[x], spent, reach))
            exact = min(1, r[x] / d[x])
            a = min(1, (r[x] + mass) / d[x])
            if accepted is None:
                self.note(u, a)
                self.note(u, exact)
                accepted = (child, u >= exact, None) if u < a else None
            spent = spent + reach * (a - exact)
            reach = reach * (1 - a)
            if accepted and (self.rule != "bounded" or reach == 0):
                break  # BoundedTV goes on, only to learn what all the siblings spend
            left = r.copy()
            if q is None or self.rule != "bounded":
                left[members] = 0
            left = np.maximum(left - d, 0)
            r = left / left.sum() if left.sum() > 0 else r
        self.spent.append(spent)
        if accepted:
            return accepted
        running = np.cumsum(r)
        self.note(np.abs(running - uniforms[0]).min(), 0, 0.1)
        past = np.flatnonzero(running > uniforms[0])
        return None, False, int(past[0] if len(past) else np.flatnonzero(r)[-1])

    def greedy_node(self, z, children, tokens):
        """({passing child: needed pooling}, argmax)."""
        p = self.distribution(z)
        best = int(z.argmax())
        passing = {}
        tried = []
        for child in children:
            x = tokens[child]
            if x in tried:
                continue
            tried.append(x)
            if x == best:
                passing[child] = False
            elif not self.barred[x]:
                _, mass, _ = self.pool(p, x, self.budget(p[x]))
                if mass > 0:
                    self.note(p[x] + mass, p[best], p[best])
                    if p[x] + mass >= p[best]:
                        passing[child] = True
        return passing, best

    def verify(self, logits, tokens, parents, uniforms, uncond=None, draft_probs=None):
        """(tokens, nodes, relaxed, status), for valid settings."""
        lo, hi = self.token_range or (0, logits.shape[1])
        drafts = [n for n in range(1, len(tokens)) if tokens[n] != -1]
        if parents[0] != -1 or any(not 0 <= parents[n] < n for n in drafts):
            return [], [], 0, BAD_TREE
        children = {0: []}
        for n in drafts:
            if parents[n] in children:
                children[parents[n]].append(n)
                children[n] = []
                if not lo <= tokens[n] < hi:
                    return [], [], 0, BAD_TOKEN

        paths = {0: ([0], 0)}
        fresh = {}
        for node in children:
            if node not in paths:
                continue
            try:
                z = self.guided(logits[node], None if uncond is None else uncond[node])
            except Unsound:
                return [], [], 0, BAD_LOGITS
            if self.temperature == 0:
                passing, fresh[node] = self.greedy_node(z, children[node], tokens)
            else:
                q = None
                if draft_probs is not None and children[node]:
                    q = np.zeros(len(z))
                    q[lo:hi] = draft_probs[node, lo:hi]
                    if not ((q >= 0) & (q < np.inf)).all():
                        return [], [], 0, BAD_LOGITS
                child, pooled, fresh[node] = self.sample_node(
                    z, q, children[node], tokens, uniforms
                )
                passing = {} if child is None else {child: pooled}
            for child, pooled in passing.items():
                paths[child] = [*paths[node][0], child], paths[node][1] + int(pooled)
        end = max(paths, key=lambda n: (len(paths[n][0]), -n))
        path, relaxed = paths[end]
        return [*(tokens[n] for n in path[1:]), fresh[end]], path, relaxed, OK
