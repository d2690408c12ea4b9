"""The kernels build for real GPUs, whether or not there is one."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("capability", "kilobytes"), [(80, 99), (90, 227)])
def test_triton(capability, kilobytes):
    """sm_80's code also runs on sm_86, so it must fit that chip's shared memory."""
    command = [sys.executable, ROOT / "tests/support/compile_triton.py", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    kernels = [json.loads(line) for line in output.splitlines()]
    source = "".join(path.read_text() for path in ROOT.glob("lantern_kernels/triton/*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"def (\w+_kernel)", source))
    assert max(kernel["shared"] for kernel in kernels) <= kilobytes * 1024


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("source", sorted(ROOT.glob("csrc/cuda/*.cu")), ids=lambda path: path.stem)
def test_cuda(source, capability, tmp_path):
    flags = ["-std=c++17", "-O3", f"-arch=sm_{capability}", "-Werror=all-warnings", "-c"]
    subprocess.run(["nvcc", *flags, source, "-o", tmp_path / "out"], check=True)
    assert f"{source.stem}_kernel".encode() in (tmp_path / "out").read_bytes()
