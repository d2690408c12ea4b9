"""Seeded random requests, and ways to run and read them."""

import random
from dataclasses import dataclass, field

import torch

import lantern_kernels as lk

from .oracle import Oracle

RULES = {"lantern": lk.Lantern, "lantern++": lk.LanternPP, "bounded": lk.BoundedTV}
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def make_rule(name, neighbors=None, value=0.0, offset=0):
    return lk.Exact() if name == "exact" else RULES[name](neighbors, value, offset=offset)


def results(verdict):
    """(tokens, nodes, relaxed, status) for each request, after checking the padding."""
    found = []
    fields = (verdict.tokens, verdict.nodes, verdict.length, verdict.relaxed, verdict.status)
    assert all(x.dtype == torch.int64 for x in fields)
    for tokens, nodes, length, relaxed, status in zip(*(x.tolist() for x in fields), strict=True):
        assert set(tokens[length:] + nodes[length:]) <= {-1}
        found.append((tokens[:length], nodes[:length], relaxed, status))
    return found


def float64(x):
    """As NumPy, with the dtype's lowest value as -inf."""
    if x is None:
        return None
    return x.double().masked_fill(x == torch.finfo(x.dtype).min, -torch.inf).cpu().numpy()


def scatter(x, rng):
    """The same values with other strides or another storage offset, amid poison."""
    style = rng.choice(["same", "same", "offset", "wide", "steps", "reversed"])
    if style == "reversed":
        order = list(range(x.ndim))[::-1]
        return x.permute(order).contiguous().permute(order)
    if style == "same":
        return x
    width = x.shape[-1]
    size, part = {
        "offset": (width + 1, slice(1, None)),
        "wide": (width + 3, slice(0, width)),
        "steps": (2 * width, slice(None, None, 2)),
    }[style]
    poison = torch.nan if x.is_floating_point() else 2**30
    view = x.new_full((*x.shape[:-1], size), poison)[..., part]
    return view.copy_(x)


def random_parents(rng, nodes):
    reach = rng.choice([1, 2, 4, nodes])
    bushy = rng.random() < 0.4
    return [-1] + [
        rng.randrange((n + 3) // 4) if bushy else rng.randrange(max(0, n - reach), n)
        for n in range(1, nodes)
    ]


@dataclass
class Case:
    logits: torch.Tensor
    tokens: torch.Tensor
    parents: torch.Tensor
    uniforms: torch.Tensor
    uncond_logits: torch.Tensor | None = None
    draft_probs: torch.Tensor | None = None
    rule: str = "exact"
    value: float | torch.Tensor = 0.0
    neighbors: torch.Tensor | None = None
    offset: int = 0
    token_range: tuple[int, int] | None = None
    settings: dict = field(default_factory=dict)

    def run(self, backend, device="cpu", rng=None):
        def place(x):
            if not isinstance(x, torch.Tensor):
                return x
            return scatter(x.to(device), rng) if rng else x.to(device)

        return lk.verify(
            place(self.logits),
            place(self.tokens),
            place(self.parents),
            rule=make_rule(self.rule, place(self.neighbors), place(self.value), self.offset),
            uncond_logits=place(self.uncond_logits),
            draft_probs=place(self.draft_probs),
            uniforms=place(self.uniforms),
            token_range=self.token_range,
            backend=backend,
            **{name: place(value) for name, value in self.settings.items()},
        )

    def oracle(self, request):
        settings = {
            name: value[request].item() if isinstance(value, torch.Tensor) else value
            for name, value in (self.settings | {"value": self.value}).items()
        }
        neighbors = None if self.neighbors is None else self.neighbors.numpy()
        where = {"offset": self.offset, "token_range": self.token_range}
        return Oracle(self.rule, neighbors=neighbors, **where, **settings)

    def expected(self):
        """The oracle's result for each request, or None where fp32 could rightly differ.

        Also sets `spent`, in the shape of `Verdict.spent`.
        """
        found = []
        self.spent = []
        rows = [float64(x) for x in (self.logits, self.uncond_logits, self.draft_probs)]
        for b, parents in enumerate(self.parents.expand_as(self.tokens).tolist()):
            oracle = self.oracle(b)
            logits, uncond, draft = (None if x is None else x[b] for x in rows)
            tokens = self.tokens[b].tolist()
            uniforms = self.uniforms[b].tolist()
            result = oracle.verify(logits, tokens, parents, uniforms, uncond, draft)
            spent = oracle.spent if result[3] == 0 else []
            self.spent.append(spent + [0.0] * (len(tokens) - len(spent)))
            found.append(result if oracle.margin > 1e-5 else None)
        return found


def random_case(seed, batch=3, nodes=None, vocabulary=None, k=None):
    """Drafts come from a blurred copy of the target, so that some pass and some fail."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    nodes = nodes or rng.choice([1, 2, 5, 9, 14])
    vocabulary = vocabulary or rng.choice([2, 5, 16, 67, 300, 1001])
    shape = (batch, nodes, vocabulary)
    dtype = rng.choice(FLOATS)
    lo = 0
    hi = vocabulary
    if vocabulary > 8 and rng.random() < 0.3:
        lo = rng.choice([1, 4])
        hi = vocabulary - rng.randrange(3)

    # On a grid, guidance is exact in fp32, so ties are the same ties in float64.
    grid = rng.choice([2, 64, 4096])
    logits = (torch.randn(shape) * rng.choice([0.5, 2, 4]) * grid).round() / grid
    uncond = ((logits + 0.3 * torch.randn(shape)) * grid).round() / grid
    draft = (logits + rng.choice([0.1, 1]) * torch.randn(shape))[..., lo:hi].softmax(-1)
    draft = torch.nn.functional.pad(draft, (lo, vocabulary - hi)).to(rng.choice(FLOATS))
    logits = logits.to(dtype)
    uncond = uncond.to(dtype)
    for x in (logits, uncond):
        masked = torch.rand(shape) < rng.choice([0, 0, 0.2])
        x[masked] = rng.choice([-torch.inf, torch.finfo(dtype).min])
        x[..., :lo] = x[..., hi:] = torch.nan

    shared = rng.random() < 0.3
    trees = [random_parents(rng, nodes) for _ in range(1 if shared else batch)]
    parents = torch.tensor(
        trees[0] if shared else trees, dtype=rng.choice([torch.int32, torch.int64])
    )
    above = parents.long().clamp(min=0).expand(batch, nodes)
    source = draft.float()[torch.arange(batch)[:, None], above] ** rng.choice([1, 3])
    source[..., lo:hi] += 1e-30
    tokens = source.flatten(0, 1).multinomial(1).view(batch, nodes)
    tokens[torch.rand(batch, nodes) < 0.05] = -1

    def choose(options):
        if rng.random() < 0.7:
            return rng.choice(options)
        return torch.tensor([rng.choice(options) for _ in range(batch)])

    tokens = tokens.to(rng.choice([torch.int32, torch.int64]))
    case = Case(logits, tokens, parents, torch.rand(batch, nodes))
    case.token_range = None if (lo, hi) == (0, vocabulary) else (lo, hi)
    case.settings = {
        "temperature": choose([0.0, 0.5, 1.0, 1.0, 1.5]),
        "top_k": choose([0, -1, 1, 3, vocabulary // 3, vocabulary - 1, vocabulary + 5]),
        "top_p": choose([1.0, 1.0, 0.93, 0.37]),
    }
    if rng.random() < 0.6:
        case.uncond_logits = uncond
        case.settings["cfg_scale"] = choose([1.0, 0.0, 3.0, 7.5])
    if rng.random() < 0.5:
        case.draft_probs = draft
    case.rule = rng.choice(["exact", *RULES])
    if case.rule != "exact":
        case.value = choose(
            [1.0, 1.7, 21.3] if case.rule == "lantern++" else [0.0, 0.07, 0.41, 0.9]
        )
        case.offset = rng.choice([0, lo])
        codes = max(2, vocabulary - case.offset - rng.randrange(2))
        k = k or rng.choice([1, 4, 40, 200])
        steps = (torch.randperm(codes - 1)[:k] + 1).to(tokens.dtype)
        if rng.random() < 0.2:  # a table with repeats, the token itself, and entries of no token
            case.neighbors = torch.randint(-2, codes + 4, (codes, len(steps)), dtype=steps.dtype)
        else:
            ring = torch.arange(codes, dtype=steps.dtype)[:, None] + steps
            case.neighbors = ring.remainder_(codes)
    return case
