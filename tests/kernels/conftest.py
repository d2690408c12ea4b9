import pytest
import torch

from lantern_kernels.cpu import extension


@pytest.fixture
def each_set():
    """Iterates over the instruction sets that this CPU has, with each in use in turn."""
    yield lambda: (extension.use(name) for name in extension.libraries())
    extension.use(extension.instruction_set())


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
