"""The page that benchmarks/report.py writes, from made-up figures."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ratios
import report

BENCHMARKS = Path(report.__file__).parent
INTERRUPTED = """
import os, signal, time

def test_first(record, timed):
    record("sorting", "cpu, long", "time", 1000, 30)
    record("sorting", "peer, long", "time", 2500, 100, **{"MB": 7})
    record("acceptance", "recall", "16 nodes", 3.141, 0.012, "tokens a pass")
    timed([list], "nothing", "list", "time")

def test_second():
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(600)
"""


def test_an_interrupted_run_keeps_its_figures(tmp_path, monkeypatch):
    for variable in ("PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER"):  # under xdist, nothing is timed
        monkeypatch.delenv(variable, raising=False)
    for name in ("conftest.py", "ratios.py"):
        shutil.copy(BENCHMARKS / name, tmp_path)
    (tmp_path / "test_new.py").write_text(INTERRUPTED)
    page = tmp_path / "measured.md"
    page.write_text("# Speed\n\nThe workloads.\n\n## Measured on an abacus\n\n### stale\n")
    # A job in a shell's background inherits an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert report.report(tmp_path, page, ["-q"]) == 130
    finally:
        signal.signal(signal.SIGINT, before)
    text = page.read_text(encoding="utf-8")
    assert text.startswith("# Speed\n\nThe workloads.\n\n## Measured on ")
    assert text.count("Measured on") == 1 and "stale" not in text and "\n### sorting\n" in text
    assert report.UNFINISHED in text and page.with_suffix(".png").exists()
    assert "| peer, long | 2,500 ± 100 (7 MB) |" in text
    assert "| cpu against peer, long | **2.50 ± 0.13** |" in text  # 3% and 4% make 5%
    assert "| tokens a pass | 16 nodes |" in text and "| recall | 3.14 ± 0.02 |" in text
    assert "±" in text.partition("| list, eager |")[2]


def test_a_run_that_measures_nothing_leaves_the_page(tmp_path):
    page = tmp_path / "measured.md"
    page.write_text("the last run")
    figures = tmp_path / "figures"
    figures.write_text('["half a li')
    report.write_page(page, ["head"], report.read_tables(figures, None), charted=True)
    assert page.read_text() == "the last run"


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [(123456, 40, "123,000 ± 1,000"), (0.01234, None, "0.0123"), (0, None, "0")],
)
def test_an_error_is_never_rounded_to_nothing(value, error, text):
    assert ratios.text(ratios.Cell("", "", "", value, error, "s", False, {})) == text


def test_the_check_and_the_benchmarks_import_no_text_library():
    """A bare GPU machine has none. None in `sys.modules` makes an import fail."""
    script = """
import importlib, pathlib, sys
sys.modules.update(ftfy=None, bs4=None)
for path in pathlib.Path().glob("*.py"):
    importlib.import_module(path.stem)
import lantern_decode.cli.main
from lantern_decode.evaluation import selfcheck
selfcheck._decode("recall", selfcheck.torch.device("cpu"))
"""
    script = f"import sys; sys.path.append({str(Path(__file__).parent)!r})" + script
    subprocess.run([sys.executable, "-c", script], cwd=BENCHMARKS, check=True)
