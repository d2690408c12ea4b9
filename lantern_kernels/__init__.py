"""Fused verification of speculative drafts. The names in `__all__` are public."""

from . import adapters, drafting, nn
from .core.checks import MAX_NODES
from .core.rules import BoundedTV, Exact, Lantern, LanternPP, Rule
from .core.verdict import NoisyVerdict, Status, Verdict
from .graphs import capture
from .ops.aggregate import aggregate
from .ops.attention import tree_attention
from .ops.cache import compact_cache
from .ops.distribution import distribution
from .ops.noisy import noisy_top_k, verify_with_noise
from .ops.proximity import proximity_table
from .ops.sample import sample
from .ops.tree import Tree
from .ops.uniforms import uniforms
from .ops.verify import verify
from .speculator import Speculator, Step

__all__ = [
    "MAX_NODES",
    "BoundedTV",
    "Exact",
    "Lantern",
    "LanternPP",
    "NoisyVerdict",
    "Rule",
    "Speculator",
    "Status",
    "Step",
    "Tree",
    "Verdict",
    "adapters",
    "aggregate",
    "capture",
    "compact_cache",
    "distribution",
    "drafting",
    "nn",
    "noisy_top_k",
    "proximity_table",
    "sample",
    "tree_attention",
    "uniforms",
    "verify",
    "verify_with_noise",
]
