"""Uses two threads, forks, and runs every CPU operation in the child: before and after loading."""

import os
import signal
import sys
import traceback

import torch
from torch.utils._pytree import tree_leaves

from lantern_kernels import selfcheck
from lantern_kernels.cpu import extension
from lantern_kernels.selfcheck.case import SMALL
from lantern_kernels.selfcheck.compare import compare


def run_in_a_child(examples):
    child = os.fork()
    if child:
        assert os.waitpid(child, 0)[1] == 0, "the last operation named hung, or was wrong"
        return
    signal.alarm(120)
    try:
        found = []
        for case, inputs, _ in examples:
            print(case.name, flush=True)
            found.append(case.call("cpu", *inputs))
        torch.set_num_threads(1)  # PyTorch's own loops would hang
        for outputs, (_, _, expected) in zip(found, examples, strict=True):
            compare(outputs, expected)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


@torch.no_grad()
def main():
    examples = []
    for case in selfcheck.CASES:
        inputs = case.inputs(SMALL, 0)
        expected = tree_leaves(case.call("reference", *(x.clone() for x in inputs)))
        examples.append((case, inputs, expected))
    torch.set_num_threads(2)
    torch.ones(2**20).exp()
    assert "lantern_kernels.cpu._bindings" not in sys.modules
    run_in_a_child(examples)
    extension.use(extension.instruction_set())
    run_in_a_child(examples)


if __name__ == "__main__":
    main()
