"""The kernels build for real GPUs and fit them, whether or not there is one."""

import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TUNED = version("triton").startswith("3.7.")  # other versions spill a few bytes here and there
MAY_SPILL = ("long rows", "verify_long_rows", "sizes of one")
STACKS = {"rotate_kernel": 32}  # no spill: sin and cos keep a table there for huge angles


# sm_80's code also runs on sm_86, so it must fit that chip's shared memory.
@pytest.mark.parametrize(("capability", "kilobytes"), [(80, 99), (89, 99), (90, 227)])
def test_triton(capability, kilobytes):
    command = [sys.executable, ROOT / "tests/support/compile_triton.py", str(capability)]
    launches = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    assert launches
    for launch in launches:
        assert launch["shared"] <= kilobytes * 1024, launch
        if TUNED and launch["call"] not in MAY_SPILL:
            assert launch["stack"] <= STACKS.get(launch["kernel"], 0), launch
        assert not launch["tf32"], launch
        assert not launch["serialised"], launch
    if capability == 90:
        source = "".join(path.read_text() for path in ROOT.glob("lantern_kernels/triton/*.py"))
        assert {x["kernel"] for x in launches} == set(re.findall(r"def (\w+_kernel)\(", source))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("source", sorted(ROOT.glob("csrc/cuda/*.cu")), ids=lambda path: path.stem)
def test_cuda(source, tmp_path):
    """The source may use only what sm_80 has, and must not spill on sm_90.

    Attention comes nearest to the limit of registers, so it is built for every supported GPU.
    """
    gpus = "sm_80,sm_86,sm_89,sm_90" if source.stem == "attention" else "sm_90"
    flags = ["-std=c++17", "-O3", "-Werror=all-warnings", "-Xptxas=-v", "-c"]
    flags += ["-arch=compute_80", f"-code={gpus}"]
    command = ["nvcc", *flags, source, "-o", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"(\d+) bytes spill", done.stderr)) == {"0"}, done.stderr
