"""Builds csrc/cuda for the host, against the stand-in for CUDA in cuda_host/."""

import fcntl
import functools
import hashlib
import importlib.util
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pybind11
import pytest

from lantern_kernels.cuda import extension
from lantern_kernels.dispatch import backends

HOST = Path(__file__).parent / "cuda_host"
CSRC = Path(__file__).parents[2] / "csrc"
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
FLAGS += ["-ffp-contract=off", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]


@functools.cache
def module():
    files = sorted([*(CSRC / "common").iterdir(), *(CSRC / "cuda").iterdir(), *HOST.iterdir()])
    recipe = repr((FLAGS, sysconfig.get_config_var("EXT_SUFFIX"), pybind11.__version__)).encode()
    digest = hashlib.sha256(recipe + b"".join(path.read_bytes() for path in files)).hexdigest()
    folder = CSRC.parent / "build" / "emulator"
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"{digest[:16]}.so"
    with (folder / "lock").open("w") as lock, tempfile.TemporaryDirectory(dir=folder) as work:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            includes = [
                f"-I{p}" for p in (HOST, pybind11.get_include(), sysconfig.get_path("include"))
            ]
            sources = [path for path in files if path.suffix in (".cu", ".cpp")]
            built = Path(work, "module.so")
            command = ["g++", *FLAGS, *includes, "-shared", "-x", "c++", *sources, "-o", built]
            subprocess.run(command, check=True)
            built.replace(library)
    spec = importlib.util.spec_from_file_location("_C", library)
    compiled = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(compiled)
    return compiled


def install(monkeypatch):
    """Until the test ends, backend="cuda" takes CPU tensors. Clear `backends.choose` after it."""
    if not shutil.which("g++"):
        pytest.skip("emulating the CUDA kernels needs g++")
    monkeypatch.setattr(extension, "module", module)
    monkeypatch.setattr(extension, "why_not", lambda device: None)
    monkeypatch.setattr(extension, "place", lambda tensor: (0, 0))
    backends.choose.cache_clear()
