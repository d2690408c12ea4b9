"""Builds the CUDA extension with ninja where there is an nvcc. pyproject.toml has the rest."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

SOURCES = sorted(str(path) for kind in ("*.cu", "*.cpp") for path in Path("csrc/cuda").glob(kind))


def find_nvcc() -> str | None:
    if os.environ.get("LANTERN_NO_CUDA", "0") not in ("", "0") or sys.platform != "linux":
        return None
    home = os.environ.get("CUDA_HOME")
    return (home and shutil.which("nvcc", path=Path(home, "bin"))) or shutil.which("nvcc")


def architectures() -> list[str]:
    """Machine code for each listed GPU, and the newest one's PTX for those that come later."""
    text = os.environ.get("LANTERN_CUDA_ARCHS") or "80 86 89 90"
    names = re.split(r"[\s,;]+", text.replace(".", "").replace("sm_", "").strip())
    if not all(name.isdigit() and int(name) >= 80 for name in names):
        raise SystemExit(f"LANTERN_CUDA_ARCHS must list numbers from 80 up, like '80 90': {text!r}")
    numbers = sorted({int(name) for name in names})
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    return [*flags, f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}"]


def command(*words: object) -> str:
    return shlex.join(str(word) for word in words).replace("$", "$$")


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        nvcc = find_nvcc()
        folder, target = Path(self.build_temp), Path(self.get_ext_fullpath(ext.name))
        folder.mkdir(parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copytree("csrc", folder / "csrc", dirs_exist_ok=True)  # no path needs escaping
        common = [nvcc, "-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden"]
        includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        # The runtime is linked statically and hidden, so it cannot clash with torch's own.
        link = [nvcc, "-shared", "-cudart=static", "-Xlinker=--exclude-libs=ALL"]
        lines = []
        for rule, flags in ((".cu", architectures()), (".cpp", includes)):
            lines += [
                f"rule compile{rule}",
                f"  command = {command(*common, *flags)} -MD -MF $out.d -c $in -o $out",
                "  depfile = $out.d",
            ]
        lines += ["rule link", f"  command = {command(*link)} $in -o $out"]
        lines += [f"build {name}.o: compile{Path(name).suffix} {name}" for name in SOURCES]
        lines += [f"build module.so: link {' '.join(f'{name}.o' for name in SOURCES)}", ""]
        (folder / "build.ninja").write_text("\n".join(lines))
        ninja = shutil.which("ninja")
        subprocess.run(
            [ninja] if ninja else [sys.executable, "-m", "ninja"], cwd=folder, check=True
        )
        shutil.copy(folder / "module.so", target)


setup(
    packages=find_namespace_packages(include=["lantern_kernels*"])
    + find_namespace_packages("python", include=["lantern_decode*"]),
    package_dir={"lantern_kernels": "lantern_kernels", "lantern_decode": "python/lantern_decode"},
    package_data={"": ["py.typed"], "lantern_decode.demo": ["weights/*.*", "weights/*/*.*"]},
    ext_modules=[Extension("lantern_kernels._C", SOURCES)] if find_nvcc() else [],
    cmdclass={"build_ext": NinjaBuild},
)
