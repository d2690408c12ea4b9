import re
import socket

from PIL import Image

from lantern_decode import demo


def test_the_demo_needs_no_network_and_keeps_an_earlier_sheet(lantern, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", None)
    (tmp_path / "demo.png").write_bytes(b"earlier")
    printed = lantern("demo", "--out", tmp_path)
    table = re.findall(r"(\d\.\d\d) +(\d+) of 10", printed)
    plain, _, recall, drafted, *relaxed = (float(rate) for rate, _ in table)
    assert plain == 1 and 1.7 < recall < drafted and min(relaxed) > 2
    assert [same == "10" for _, same in table] == [True] * 4 + [False] * 2
    assert len(re.findall(r"\d% ± \d+%", printed)) == 5
    assert (tmp_path / "demo.png").read_bytes() == b"earlier"
    with Image.open(tmp_path / "demo-2.png") as sheet:
        assert sheet.width > 10 * 64 and sheet.height > 6 * 64


def test_the_weights_fit_in_8_mb():
    assert sum(path.stat().st_size for path in demo.MODEL.parent.rglob("*")) <= 8e6
