"""Compiles Triton's launches for a GPU that is not there: `python compile_triton.py 80 [--all]`.

The real launchers run on tensors with no data, so kernels are specialised as they would be in use.
Prints a JSON line for each.
"""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import lantern_kernels as lk
from lantern_kernels import selfcheck
from lantern_kernels.core import hardware
from lantern_kernels.dispatch import backends
from lantern_kernels.selfcheck.case import REAL
from lantern_kernels.triton import launch

MULTIPROCESSORS = {80: 108, 86: 82, 89: 128, 90: 132}
ON = {"backend": "triton"}


class Absent:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def real_size(case):
    case.call("triton", *(x.to("meta") for x in case.inputs(REAL, 0)))


def attention(width, dtype=torch.bfloat16, page=None):
    q, prefix = empty(2, 60, 32, width, dtype=dtype).transpose(1, 2), empty(2, dtype=torch.int64)
    k, options = empty(2, 32, 1088, width, dtype=dtype), {}
    if page:
        k = empty(500, page, 32, width, dtype=dtype)
        options = {"page_table": empty(2, 1088 // page, dtype=torch.int32), "layout": "NHD"}
    lk.tree_attention(q, k, k, lk.Tree.chain(60), prefix, start=prefix, **options, **ON)


def long_rows():
    logits = empty(1, 6, 50_257, dtype=torch.float16)
    lk.verify(logits, empty(1, 6, dtype=torch.int32), draft_probs=logits, top_k=50, **ON)


def sizes_of_one():
    """Triton turns an argument of 1 into a constant, which is another type."""
    one, index = empty(1, 1, 2), empty(1, 1, dtype=torch.int64)
    rule, uniforms = lk.Lantern(index, 0.1, offset=1), empty(1, 1, dtype=torch.float32)
    lk.verify(one, index, index, rule=rule, token_range=(1, 2), uniforms=uniforms, **ON)
    lk.distribution(one, token_range=(1, 2), **ON)
    lk.aggregate(one[0, :, :1], index, rule, **ON)
    lk.uniforms(index[0], index[0], 1, **ON)
    lk.Tree(index, max_depth=1, max_children=1, **ON)
    lk.proximity_table(empty(2, 1), 1, **ON)
    cache = empty(1, 1, 1, 1)
    lk.tree_attention(cache, cache, cache, lk.Tree.chain(1), 0, page_table=index, **ON)
    lk.compact_cache(cache, index, 0, page_table=index, **ON)


CASES = {
    case.name: functools.partial(real_size, case)
    for case in selfcheck.CASES
    if "triton" in backends.serving(case.operation)
}
CALLS = CASES | {
    "heads of 100": lambda: attention(100),
    "heads of 128": lambda: attention(128),
    "heads of 128 in pages": lambda: attention(128, page=16),
    "heads of 256 in pages": lambda: attention(256, page=16),
    "fp32 heads of 128 in pages": lambda: attention(128, torch.float32, page=1),
    "fp32 heads of 256": lambda: attention(256, torch.float32),
    "4,096 neighbors": lambda: lk.proximity_table(empty(16384, 8), 4096, **ON),
    "long rows": long_rows,
    "sizes of one": sizes_of_one,
}
# Other calls launch the same kernel as these.
_ALIKE = ("verify_exact", "verify_lantern", "verify_greedy_chain", "verify_long_rows")
# Every kernel once, and for the other GPUs those that come nearest to a limit.
QUICK = {
    80: ["verify_lantern", "tree_attention", "heads of 100", "heads of 128", "long rows"],
    89: ["heads of 128 in pages", "heads of 256 in pages", "4,096 neighbors", "sizes of one"],
    90: [name for name in CASES if name not in _ALIKE] + ["heads of 128"],
}


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        wanted = ["-res-usage", "-sass"] if "wgmma" in kernel.asm["ptx"] else ["-res-usage"]
        command = [triton.knobs.nvidia.cuobjdump.path, *wanted, file.name]
        tools = {"NVDISASM_PATH": os.path.dirname(triton.knobs.nvidia.nvdisasm.path)}
        text = subprocess.check_output(
            command, text=True, env=os.environ | tools, stderr=subprocess.STDOUT
        )
    registers, stack = (int(re.search(rf"{key}:(\d+)", text)[1]) for key in ("REG", "STACK"))
    return {
        "kernel": kernel.name,
        "registers": registers,
        "stack": stack,
        "shared": kernel.metadata.shared,
        "tf32": ".tf32" in kernel.asm["ptx"],
        "serialised": 0 < text.count("HGMMA") <= text.count("WARPGROUP.DEPBAR"),
    }


def main(capability, names):
    triton.runtime.driver.set_active(Absent(capability))
    why_not = backends.why_not
    backends.why_not = lambda name, device: None if name == "triton" else why_not(name, device)
    hardware.multiprocessors = lambda device: MULTIPROCESSORS[capability]
    launch.capability = lambda device: capability
    run, seen = JITFunction.run, set()

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps({"call": name} | describe(kernel)), flush=True)

    JITFunction.run = compile_only
    for name in names:
        CALLS[name]()


if __name__ == "__main__":
    capability = int(sys.argv[1])
    main(capability, CALLS if sys.argv[2:] == ["--all"] else sys.argv[2:] or QUICK[capability])
