"""Fused verification of speculative drafts. The names in `__all__` and `adapters` are public."""

from . import adapters
from .graphs import capture
from .ops.aggregate import aggregate
from .ops.attention import tree_attention
from .ops.cache import compact_cache
from .ops.distribution import distribution
from .ops.noisy import NoisyVerdict, noisy_top_k, verify_with_noise
from .ops.proximity import proximity_table
from .ops.sample import sample
from .ops.uniforms import uniforms
from .ops.verify import verify
from .rules import BoundedTV, Exact, Lantern, LanternPP, Rule
from .tree import Tree
from .verdict import Status, Verdict

__all__ = [
    "BoundedTV",
    "Exact",
    "Lantern",
    "LanternPP",
    "NoisyVerdict",
    "Rule",
    "Status",
    "Tree",
    "Verdict",
    "adapters",
    "aggregate",
    "capture",
    "compact_cache",
    "distribution",
    "noisy_top_k",
    "proximity_table",
    "sample",
    "tree_attention",
    "uniforms",
    "verify",
    "verify_with_noise",
]
