"""How much of its neighbors' probability a draft may pool. docs/verify.md defines each rule."""

import numpy as np
import torch
from torch import Tensor

from . import checks
from .arguments import Pooling

EXACT, LANTERN, LANTERN_PP, BOUNDED_TV = range(4)  # csrc/common/constants.h has the same numbers

Table = Tensor | np.ndarray
_NO_POOLING = Pooling(EXACT, None, 0.0, 0)


class Rule:
    """The type of the four rules, for annotations. It cannot be extended.

    Attributes:
        neighbors: the table [C,k] as a tensor, or None under `Exact`.
        budget: `delta` or `ratio`, as given. 0 under `Exact`.
        offset: the token that the table's row 0 stands for.
    """

    _kind: int
    neighbors: Tensor | None = None
    budget: float | Tensor = 0.0
    offset: int = 0

    def _pooling(self, batch: int, device: torch.device) -> Pooling:
        """This rule, checked against a call's batch and on its device."""
        return _NO_POOLING


class Exact(Rule):
    """No pooling: the emitted tokens follow the target's distribution exactly."""

    _kind = EXACT

    def __repr__(self) -> str:
        return "Exact()"


class _Relaxed(Rule):
    neighbors: Tensor
    _name = "delta"
    _bounds = 0.0, 1.0, "between 0 and 1"

    def __init__(self, neighbors: Table, value: float | Tensor, offset: int) -> None:
        self._portable = isinstance(neighbors, np.ndarray)
        if not isinstance(neighbors, (Tensor, np.ndarray)):
            raise TypeError(f"neighbors must be a tensor or array, not {type(neighbors).__name__}")
        if neighbors.ndim != 2 or neighbors.shape[1] > checks.MAX_NEIGHBORS:
            raise ValueError(
                f"neighbors must be [C,k] with k at most {checks.MAX_NEIGHBORS:,}, not "
                f"{list(neighbors.shape)}; pass a slice such as neighbors[:, :1000]"
            )
        if isinstance(neighbors, np.ndarray):
            if neighbors.dtype.kind not in "iu":
                raise TypeError(f"neighbors must hold integers, not {neighbors.dtype}")
            wide = not np.can_cast(neighbors.dtype, np.int32)
            neighbors = torch.from_numpy(neighbors.astype(np.int64 if wide else np.int32))
        elif neighbors.dtype == getattr(torch, "uint16", None):  # from torch 2.3 on
            neighbors = neighbors.int()
        checks.tensor("neighbors", neighbors, checks.INDICES)
        if isinstance(value, Tensor):
            checks.tensor(self._name, value, checks.FLOATS + checks.INDICES, layout="[B]")
        else:
            value = checks.number(self._name, value, *self._bounds)
        self.neighbors = neighbors
        self.budget = value
        self._copies: dict[torch.device, Tensor] = {}
        self.offset = checks.integer("offset", offset, 0, 2**30)

    def _pooling(self, batch: int, device: torch.device) -> Pooling:
        table = self.neighbors
        if table.device != device:
            if not self._portable:
                checks.tensor("neighbors", table, checks.INDICES, None, device)
            if device not in self._copies:
                self._copies[device] = table.to(device)
            table = self._copies[device]
        if isinstance(self.budget, Tensor):
            checks.tensor(self._name, self.budget, (self.budget.dtype,), (batch,), device)
        return Pooling(self._kind, table, self.budget, self.offset)

    def __repr__(self) -> str:
        shape = list(self.neighbors.shape)
        value = f"{self._name}={self.budget}"
        return f"{type(self).__name__}(neighbors={shape}, {value}, offset={self.offset})"


class Lantern(_Relaxed):
    """LANTERN: each draft may pool up to `delta`.

    `delta` bounds one candidate's distortion, not the emitted token's, which can be far larger
    with many siblings or sampled drafts. Row j and entry j of `neighbors` [C,k] mean token
    `offset` + j. A NumPy table is copied to the device on first use, so build the rule once.
    """

    _kind = LANTERN

    def __init__(self, neighbors: Table, delta: float | Tensor, *, offset: int = 0) -> None:
        super().__init__(neighbors, delta, offset)


class LanternPP(_Relaxed):
    """LANTERN++: pooling may raise a draft's probability by a factor of up to `ratio`."""

    _kind = LANTERN_PP
    _name = "ratio"
    _bounds = 1.0, checks.MAX_FLOAT, "finite and at least 1"

    def __init__(self, neighbors: Table, ratio: float | Tensor, *, offset: int = 0) -> None:
        super().__init__(neighbors, ratio, offset)


class BoundedTV(_Relaxed):
    """Siblings share one budget, so each emitted token is within `delta` in total variation."""

    _kind = BOUNDED_TV

    def __init__(self, neighbors: Table, delta: float | Tensor, *, offset: int = 0) -> None:
        super().__init__(neighbors, delta, offset)


def check(rule: object) -> None:
    if not isinstance(rule, (Exact, _Relaxed)):
        raise TypeError(
            f"rule must be Exact(), Lantern(...), LanternPP(...) or BoundedTV(...), not {rule!r}"
        )
