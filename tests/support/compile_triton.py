"""Compiles every Triton kernel for a GPU that is not there: `python compile_triton.py 80`.

The real launchers run on CPU tensors, so kernels are specialised as they would be in use. Prints
a JSON line for each, with its shared memory.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import lantern_kernels as lk
from lantern_kernels import backends
from lantern_kernels.ops import noisy, recall


class Absent:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def shared_noise_calls():
    on, logits = {"backend": "triton"}, torch.empty(2, 64, 16384, dtype=torch.bfloat16)
    guided, index = {"uncond_logits": logits, "cfg_scale": 3.0}, torch.zeros(2, 64).long()
    noise = {"seeds": index[:, 0], "position": index[:, 0], **on}
    verdict = noisy.verify_with_noise(logits, index, index, keep=8, **noise, **guided)
    noisy.verify_with_noise(logits[:, :1, :2], index[:, :1], token_range=(1, 2), **noise)
    noisy.noisy_top_k(logits[:, :1, :100], index[:, 0], index[:, :1], 1, **on)
    memory = recall.empty_memory(2, 64, "cpu")
    for forced, steps in [(None, index[:, 0]), (index[0], None)]:
        shape = {"length": 64, "row": 8, "nodes": 64, "spine": 1, "forced": forced}
        tree = recall.grow_tree(memory, index, index[:, 0], **shape, **on)
        recall.remember(memory, tree, verdict.top_tokens, verdict.top_scores, steps, **on)


def calls():
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    on = {"backend": "triton"}
    table, each = empty(16384, 1000, dtype=torch.int32), torch.ones(1)
    logits, tokens = empty(1, 59, 16384), empty(1, 59, dtype=torch.int64)
    guided = {"uncond_logits": logits, "cfg_scale": 3.0, "top_k": 1000}
    lk.verify(logits, tokens, tokens[0], rule=lk.Lantern(table, 0.4), **guided, **on)
    lk.verify(empty(8, 1, 5), tokens[:, :1].expand(8, 1), temperature=0, **on)
    wide, many = empty(1, 256, 40_001, dtype=torch.float16), empty(1, 256, dtype=torch.int32)
    rule = lk.BoundedTV(table[:, :10].long(), each, offset=4)
    settings = {
        "temperature": each,
        "top_p": each,
        "top_k": each.long(),
        "token_range": (4, 40_000),
    }
    lk.verify(wide, many, many, rule=rule, draft_probs=wide.float(), **settings, **on)
    small = logits[..., :100].float()
    lk.verify(small, tokens, rule=lk.LanternPP(table[:1, :1], 2), draft_probs=small, **on)
    lk.distribution(logits, **guided, **on)
    lk.distribution(wide, **settings, **on)
    for rule in (lk.Exact(), lk.LanternPP(table, each)):
        lk.aggregate(logits, tokens[..., None], rule, **on)
    lk.sample(logits.float(), torch.rand(1, 59, 5), **on)
    lk.sample(wide, torch.rand(1, 256, 1), **on)
    lk.uniforms(tokens[0], many[0, :59], 59, **on)
    lk.proximity_table(empty(2048, 8, dtype=torch.float32), 1000, **on)
    lk.proximity_table(empty(2, 1), 1, **on)
    lk.Tree(many, max_depth=1, max_children=1, **on)
    # Triton turns an argument of 1 into a constant, which is another type.
    one, index, ones = empty(1, 1, 2), tokens[:, :1], {"token_range": (1, 2), **on}
    lk.verify(one, index, index, rule=lk.Lantern(table[:1, :1], 0.1, offset=2), **ones)
    lk.distribution(one, **ones)
    lk.aggregate(one[0, :, :1], index, lk.Lantern(table[:1, :1], 0.1, offset=1), **on)
    lk.uniforms(index[0], index[0], 1, **on)
    lk.Tree(index, max_depth=1, max_children=1, **on)
    lengths = tokens[0, :2]
    lk.compact_cache(empty(36, 2, 2, 20, 64, 64), tokens.expand(2, -1), lengths, **on)
    lk.compact_cache(empty(1, 1, 1, 1), tokens[:, :1], 0, **on)
    for width, dtype, nodes, kv_heads in [
        (64, torch.bfloat16, 60, 8), (128, torch.float16, 60, 2), (100, torch.float16, 1, 8),
        (256, torch.float16, 256, 8), (128, torch.float32, 33, 8), (256, torch.float32, 5, 1),
    ]:  # fmt: skip
        q, k = empty(2, 8, nodes, width, dtype=dtype), empty(2, kv_heads, 1024, width, dtype=dtype)
        if dtype == torch.bfloat16:  # on a CPU the launcher would widen it
            q, k = q.to("meta"), k.to("meta")
        prefix = lengths.to(q.device) if nodes > 5 else 3
        lk.tree_attention(q, k, k, lk.Tree.chain(nodes), prefix, start=prefix, **on)


def main(capability):
    triton.runtime.driver.set_active(Absent(capability))
    backends.why_not = lambda *_: None
    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        report = {"name": kernel.name, "shared": kernel.metadata.shared}
        print(json.dumps(report | {"bytes": len(kernel.asm["cubin"])}), flush=True)

    JITFunction.run = compile_only
    calls()
    shared_noise_calls()


if __name__ == "__main__":
    main(int(sys.argv[1]))
