"""Builds the extensions with ninja, where there are compilers. pyproject.toml has the rest."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

# csrc/cpu/runtime/bindings.cpp asks the CPU for the same features.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_SETS = {"baseline": [], "avx2": AVX2, "avx512": AVX512}

PYTHON_HEADERS = f"-I{sysconfig.get_path('include')}"
PROBE = """#include <Python.h>
#include <variant>
typedef float F __attribute__((vector_size(16)));
typedef int I __attribute__((vector_size(16)));
F probe(I x) { return x > 0 ? __builtin_convertvector(x, F) : F{}; }
"""


class Module(NamedTuple):
    compiles: dict[str, list[str]]  # each source file's command
    link: list[str]


def switched_off(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def sources(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path().glob(pattern))


def binding_headers() -> list[str]:
    import pybind11

    return [f"-I{pybind11.get_include()}", PYTHON_HEADERS]


def find_nvcc() -> str | None:
    if switched_off("LANTERN_NO_CUDA") or sys.platform != "linux":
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


def cuda_modules() -> dict[str, Module]:
    nvcc = find_nvcc()
    if nvcc is None:
        return {}
    common = [nvcc, "-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    compiles = dict.fromkeys(sources("csrc/cuda/*.cu"), common + architectures())
    compiles |= dict.fromkeys(sources("csrc/cuda/*.cpp"), common + binding_headers())
    # The runtime is linked statically and hidden, so it cannot clash with torch's own.
    link = [nvcc, "-shared", "-cudart=static", "-Xlinker=--exclude-libs=ALL"]
    return {"lantern_kernels._C": Module(compiles, link)}


def works(compiler: list[str], source: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cpp").write_text(source)
        try:
            done = subprocess.run([*compiler, "probe.cpp"], cwd=folder, capture_output=True)
        except OSError:
            return False
    return done.returncode == 0


def instruction_sets() -> dict[str, list[str]]:
    known = X86_SETS if platform.machine() == "x86_64" else {"baseline": []}
    names = os.environ.get("LANTERN_CPU_SETS", "").replace(",", " ").split() or list(known)
    if not set(names) <= set(known):
        raise SystemExit(f"LANTERN_CPU_SETS may list {', '.join(known)}, not {' '.join(names)}")
    return {name: known[name] for name in names}


def cpu_modules() -> dict[str, Module]:
    """The bindings, and a library of all the operations for each instruction set."""
    if switched_off("LANTERN_NO_CPU") or sys.platform == "win32":
        return {}
    found = [name for name in ("c++", "g++", "clang++") if shutil.which(name)]
    compiler = shlex.split(os.environ.get("CXX", "")) or found[:1]
    common = [*compiler, "-std=c++17", "-fPIC", "-fvisibility=hidden", "-pthread"]
    if not compiler or not works([*common, PYTHON_HEADERS, "-c"], PROBE):
        print("No CPU back end: it needs g++ or clang++, and Python's headers", file=sys.stderr)
        return {}
    link = [*common, "-shared"]
    link += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-ldl"]
    bindings = {"csrc/cpu/runtime/bindings.cpp": [*common, "-O2", *binding_headers()]}
    modules = {"lantern_kernels.cpu._bindings": Module(bindings, link)}

    flags = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-psabi"]
    # On Linux torch's threads are OpenMP's, and are shared. On macOS a second runtime would abort.
    if sys.platform == "linux" and works([*link, "-fopenmp"], "#include <omp.h>"):
        flags.append("-fopenmp")
    files = sources("csrc/cpu/*.cpp", "csrc/cpu/runtime/library.cpp")
    for name, features in instruction_sets().items():
        compiles = dict.fromkeys(files, common + flags + features)
        modules[f"lantern_kernels.cpu._{name}"] = Module(compiles, link + flags)
    return modules


MODULES = cpu_modules() | cuda_modules()


def command(words: list[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def ninja_file() -> str:
    lines = ["rule compile", "  command = $tool -MD -MF $out.d -c $in -o $out"]
    lines += ["  depfile = $out.d", "  description = $out"]
    lines += ["rule link", "  command = $tool $in -o $out", "  description = $out"]
    for name, module in MODULES.items():
        for source, words in module.compiles.items():
            lines += [f"build {name}/{source}.o: compile {source}", f"  tool = {command(words)}"]
        objects = " ".join(f"{name}/{source}.o" for source in module.compiles)
        lines += [f"build {name}.so: link {objects}", f"  tool = {command(module.link)}"]
    return "\n".join([*lines, ""])


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        # Only the bindings depend on Python, so installs into several environments share the rest.
        folder = Path("build", "ninja")
        shutil.copytree("csrc", folder / "csrc", dirs_exist_ok=True)  # no path needs escaping
        (folder / "build.ninja").write_text(ninja_file())
        ninja = shutil.which("ninja")
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        program = [ninja] if ninja else [sys.executable, "-m", "ninja"]
        subprocess.run(program + jobs, cwd=folder, check=True)
        for stale in Path(self.build_lib).glob("lantern_kernels/**/*.so"):
            stale.unlink()  # from a build with other settings, and it would go in the wheel
        for name in MODULES:
            target = Path(self.get_ext_fullpath(name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / f"{name}.so", target)


setup(
    packages=find_namespace_packages(include=["lantern_kernels*"])
    + find_namespace_packages("python", include=["lantern_decode*"]),
    package_dir={"lantern_kernels": "lantern_kernels", "lantern_decode": "python/lantern_decode"},
    package_data={"": ["py.typed"], "lantern_decode.demo": ["weights/*.*", "weights/*/*.*"]},
    ext_modules=[Extension(name, []) for name in MODULES],
    cmdclass={"build_ext": NinjaBuild},
)
