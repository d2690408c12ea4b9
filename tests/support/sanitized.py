"""Builds the CPU operations under AddressSanitizer and UBSan, and runs each on random bits.

The build has 16 lanes whatever the CPU, and no OpenMP. So it also runs AVX-512's shapes of code,
though not its instructions, and the threads that a compiler without OpenMP gets.
"""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from lantern_kernels import selfcheck
from lantern_kernels.cpu import extension
from lantern_kernels.nn import BlockWeights, FusedBlocks, Rotary, Rotation, pack
from lantern_kernels.selfcheck.case import TINY, Case, Sizes, dynamic_tree
from lantern_kernels.selfcheck.compare import check_eagerly
from support.calls import spoil

ROOT = Path(__file__).parents[2]
COMPILER = ["g++", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wno-psabi"]
COMPILER += ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
COMPILER += os.environ.get("LANTERN_SANITIZE_FLAGS", "-O0 -DLANTERN_LANES=16").split()
# Nothing here is a multiple of a vector, and rows are long enough for top-k to guess its floor.
ODD = Sizes(2, 59, 5, 2101, 37, 77, 2, 22, 112, torch.bfloat16)


def build():
    sources = [*sorted(ROOT.glob("csrc/cpu/*.cpp")), ROOT / "csrc/cpu/runtime/library.cpp"]
    text = b"".join(path.read_bytes() for path in [*sources, *sorted(ROOT.glob("csrc/**/*.h"))])
    folder = (
        ROOT / "build/sanitized" / hashlib.sha256(repr(COMPILER).encode() + text).hexdigest()[:16]
    )
    library, objects = folder / "operations.so", [folder / f"{path.stem}.o" for path in sources]
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        commands = [[*COMPILER, "-c", x, "-o", y] for x, y in zip(sources, objects, strict=True)]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda command: subprocess.run(command, check=True), commands))
        subprocess.run([*COMPILER, "-shared", *objects, "-o", folder / "partial"], check=True)
        (folder / "partial").replace(library)
    return library


def run():
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-m", "support.sanitized", build()]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)


@torch.no_grad()
def block(backend, x, cache, parents, root, start, rates, gain, *matrices):
    tree = dynamic_tree(parents, backend)
    rotation = Rotation(Rotary(rates), -start, root, tree.depth)
    qkv, out, gate_up, down = matrices
    packed = (pack(out), pack(gate_up, torch.int16 if x.dtype == torch.float32 else None))
    products = [(weight, None) for weight in (qkv, *packed, down)]
    blocks = [BlockWeights(gain, gain, *products, 1e-5)] * 2
    assert FusedBlocks(blocks).run(x, rotation, cache, tree, start) is not None


def _block_inputs(s):
    width = s.heads * s.head_width
    x, cache = (
        s.normal(s.batch, s.nodes, width),
        s.normal(2, 2, s.batch, s.heads, s.slots, s.head_width),
    )
    matrices = (
        s.normal(*shape) for shape in [(3 * width, width), (width, width), (14, width), (width, 7)]
    )
    places = s.parents(), s.lengths(), s.lengths() // 2
    return x, cache, *places, torch.rand(s.head_width // 2), s.normal(width), *matrices


def _feed_random_bits(case, sizes, seeds):
    clean = case.inputs(sizes, 0)
    for seed in range(seeds):
        torch.manual_seed(seed)
        # Spoiling all at once would mostly end at the first check, so most rounds spoil one input.
        victim = seed % (len(clean) + 1)
        hit = range(len(clean)) if victim == len(clean) else [victim]
        style = seed // (len(clean) + 1)
        case.call("cpu", *(spoil(x, style) if i in hit else x.clone() for i, x in enumerate(clean)))


def main():
    extension.use(sys.argv[1])
    torch.set_num_threads(1)
    unused = set(vars(extension.native))
    for name, function in list(vars(extension.native).items()):

        def recorded(*args, name=name, function=function, **named):
            unused.discard(name)
            return function(*args, **named)

        setattr(extension.native, name, recorded)
    rounds = int(os.environ.get("LANTERN_SANITIZE_ROUNDS", 1))
    for case in [*selfcheck.CASES, Case("block", block, _block_inputs)]:
        print(case.name, flush=True)
        inputs = len(case.inputs(TINY, 0)) + 1
        _feed_random_bits(case, TINY, 6 * inputs * rounds)
        _feed_random_bits(case, ODD._replace(nodes=5, dtype=torch.float16), 2 * inputs * rounds)
        if case.operation != "block":
            check_eagerly(case, ODD, "cpu", torch.device("cpu"))
    torch.set_num_threads(3)
    check_eagerly(next(c for c in selfcheck.CASES if c.name == "distribution"), ODD, "cpu", "cpu")
    assert not unused, f"no case calls {unused}"


if __name__ == "__main__":
    main()
