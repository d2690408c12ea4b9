import sys

import pytest

from lantern_kernels import __main__ as command
from lantern_kernels.triton import verify


@pytest.fixture
def report(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["lantern_kernels"])
    return lambda: (command.main(), capsys.readouterr().out)


def test_every_back_end_is_accounted_for(report, device):
    status, output = report()
    assert status == 0
    assert "triton     matches the reference" in output and "reference  usable" in output
    assert device.type == "cuda" or "cuda       unusable: " in output


def test_a_wrong_kernel_fails_the_check(report, monkeypatch):
    monkeypatch.setattr(verify.launch, "setting", lambda value: (None, 0, 1.0))
    status, output = report()
    assert status == 1 and "triton     FAILS" in output
