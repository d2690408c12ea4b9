"""`auto` beside a real Triton that lacks parts of the language, as LANTERN's 3.0 does."""

import warnings

import pytest

from lantern_kernels import selfcheck, triton
from lantern_kernels.dispatch import backends
from lantern_kernels.selfcheck.case import TINY
from lantern_kernels.selfcheck.compare import check_eagerly

pytestmark = pytest.mark.skipif(triton.builds_all_kernels(), reason="needs an old Triton")


def test_only_what_cannot_be_built_falls_back(device, monkeypatch, request):
    monkeypatch.setattr(triton, "DEVICES", ("cuda", "cpu"))  # a CPU's tensors are interpreted
    monkeypatch.setattr(backends, "FUSED", {"triton": triton})
    monkeypatch.setattr(backends, "_banned", {})
    backends.choose.cache_clear()
    request.addfinalizer(backends.choose.cache_clear)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for case in selfcheck.CASES:
            check_eagerly(case, TINY, "auto", device)
    said = " ".join(str(warning.message) for warning in caught)
    kept = {x for x in triton.OPERATIONS if backends.choose(x, "auto", device) == "triton"}
    assert "swiglu" in kept and "verify" not in kept
    for operation in triton.OPERATIONS:
        assert (f"cannot build {operation} (" in said) == (operation not in kept)
