import re
import runpy
import shlex
import socket
from pathlib import Path

import pytest
import torch
from PIL import Image

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode import demo
from lantern_decode.demo import loops
from lantern_decode.demo.gpt import GPT


def test_the_demo_needs_no_network_and_names_a_command_that_runs(lantern, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", None)
    monkeypatch.chdir(tmp_path)
    Path("demo").mkdir()
    Path("demo/demo.png").write_bytes(b"earlier")
    printed = lantern("demo")
    rates = map(float, re.findall(r" (\d\.\d\d)$", printed, re.MULTILINE))
    ordinary, speculator, decoder, recall, drafted, *relaxed = rates
    assert ordinary == 1 <= decoder and speculator > 2 and 2 < recall < drafted
    assert len(relaxed) == 2 and min(relaxed) > 2
    assert len(re.findall(r"\d\.\d ± \d+\.\d", printed)) == 2
    assert Path("demo/demo.png").read_bytes() == b"earlier"
    with Image.open("demo/demo-2.png") as sheet:
        assert sheet.width > 10 * 64 and sheet.height > 4 * 64
    assert "3 new" in lantern(*shlex.split(printed.rpartition(": lantern ")[2]))


@pytest.fixture(scope="module")
def model():
    return ld.load_model("demo", device="cpu", dtype=torch.float32)


def test_the_ordinary_loops_draw_the_decoders_tokens(model):
    decoder = ld.Decoder(model, nodes=4, cfg_scale=3, top_k=100)
    sampled, greedy = decoder.generate([ld.Request(3, seed=5), ld.Request(8, top_k=1)])
    assert loops.speculative(GPT(), 3, 5, 3, 100).tokens.tolist() == sampled.tokens
    assert loops.ordinary(GPT(), 8, 0, 3, 1).tokens.tolist() == greedy.tokens


def test_a_speculator_under_a_relaxed_rule_draws_the_decoders_tokens(model):
    rule = lk.BoundedTV(lk.proximity_table(model.codebook(), 32), 0.4)
    (result,) = ld.Decoder(model, draft="jacobi", nodes=8, rule=rule).generate([2], seed=1)
    gpt = GPT()
    cond, uncond = gpt.prefill([2])
    spec = lk.Speculator(
        cond, uncond_logits=uncond, length=64, seeds=[1], nodes=8, rule=rule, cfg_scale=2
    )
    for step in spec:
        cond, uncond = gpt(step.tokens, step.start)
        spec.accept(cond, uncond_logits=uncond)
    # The decoder's window keeps its size to the end, and so draws other numbers there.
    assert spec.tokens[0, :56].tolist() == result.tokens[:56] and result.relaxed


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(Path(__file__).parents[2] / "python/examples/speculator.py", run_name="__main__")
    passes, same = re.match(
        r"(\d+) passes in place of 64; .*: (\w+)", capsys.readouterr().out
    ).groups()
    assert int(passes) < 32 and same == "True" and Path("speculator.png").exists()


def test_the_weights_fit_in_8_mb():
    assert sum(path.stat().st_size for path in demo.MODEL.parent.rglob("*")) <= 8e6
