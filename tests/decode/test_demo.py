import re
import socket
from pathlib import Path

from PIL import Image

from lantern_decode import demo

EXAMPLES = Path(__file__).parents[2] / "python/examples"


def test_the_demo_needs_no_network_and_keeps_an_earlier_sheet(lantern, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", None)
    (tmp_path / "demo.png").write_bytes(b"earlier")
    rates = re.findall(r"(\d\.\d\d) +[\d.]+$", lantern("demo", "--out", tmp_path), re.MULTILINE)
    plain, exact, relaxed, *others = map(float, rates)
    assert plain == 1 and len(others) == 3 and min(exact, *others) > 1.7 and relaxed > exact
    assert (tmp_path / "demo.png").read_bytes() == b"earlier"
    with Image.open(tmp_path / "demo-2.png") as sheet:
        assert sheet.width > 10 * 64 and sheet.height > 6 * 64


def test_the_weights_fit_in_8_mb():
    assert sum(path.stat().st_size for path in demo.MODEL.parent.rglob("*")) <= 8e6
