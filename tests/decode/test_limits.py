"""Input past a stated limit is refused at once. One process tries all of it, under a cap."""

import json
import subprocess
import sys

import pytest

# After its imports, the process may take 512 MiB more memory and 20 more seconds of CPU time.
CAPPED = """
import contextlib, io, json, resource, sys, time
from lantern_decode.cli.main import main
libraries = sorted({"ftfy", "bs4", "transformers", "matplotlib"} & sys.modules.keys())
with open("/proc/self/statm") as file:
    memory = int(file.read().split()[0]) * resource.getpagesize() + 2**29
resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20,) * 2)
printed = []
for command in json.load(sys.stdin):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        printed.append([main(command), errors.getvalue()])
print(json.dumps([libraries, printed]))
"""
MANY = " ".join(map(str, range(1, 60)))
COMMANDS = [
    *(f"generate --count {10**power}" for power in (8, 12, 30)),
    f"generate --per-prompt {10**12}",
    "generate --per-prompt 200000",  # of each of ten classes
    *(f"generate --label 0 --npz-size {10**power}" for power in (5, 10)),
    *(f"generate --label 0 --grid {grid}" for grid in (10**5, 10**10, f"2x{10**10}")),
    f"generate --label 0 --batch-size {10**9}",
    "generate --label 0 --drafter demo --tree wide.json",
    "generate --label 0 --drafter demo --tree sparse.json",
    "generate --prompts sparse.json",
    f"sweep --count {10**8}",
    f"sweep --feature-size {10**5}",
    f"sweep --k {MANY} --window {MANY} --depth {MANY} --beam {MANY}",
    f"train-drafter --samples {10**12}",
    f"train-drafter --samples 4 --batch-size {10**12}",
    f"train-drafter --samples 4 --epochs {10**30}",
]
NESTED = [
    "generate --label 0 --drafter demo --tree deep.json",
    "generate --label 0 --drafter demo --tree signs.json",
    "generate --prompts deep.json",
]


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_past_a_limit_is_one_line_and_starting_imports_no_text_library(tmp_path):
    (tmp_path / "wide.json").write_text("[" + "[0]," * 10**6 + "]")
    (tmp_path / "deep.json").write_text("[" * 10**5 + "]" * 10**5)
    (tmp_path / "signs.json").write_text("[" + "-" * 10**5 + "1]")
    with (tmp_path / "sparse.json").open("wb") as file:
        file.truncate(6 * 2**30)
    flags = ["--model", "demo", "--device", "cpu", "--out", "out"]  # CUDA maps more than the cap
    commands = json.dumps([command.split() + flags for command in COMMANDS + NESTED])
    process = subprocess.run(
        [sys.executable, "-c", CAPPED],
        input=commands,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    libraries, printed = json.loads(process.stdout)
    assert libraries == []
    for command, (status, message) in zip(COMMANDS + NESTED, printed, strict=True):
        assert status == 1 and message.count("\n") == 1 and len(message) < 300, (command, message)
        assert ("nest" if command in NESTED else "limit") in message, (command, message)
    assert not (tmp_path / "out").exists()
