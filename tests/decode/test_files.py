import pytest
import torch
from safetensors import safe_open

from lantern_decode.io import files


@pytest.mark.parametrize("text", ["", "a", '海边 "x"\\\n\x00\x7f'])
def test_the_same_tensors_and_metadata_give_the_same_bytes(text, tmp_path):
    tensors = {"b": torch.arange(3, dtype=torch.int16), "a": torch.ones(2, 1, dtype=torch.float64)}
    metadata = {f"key {n}": text * n for n in range(12)}  # 12! orders, so none repeats by chance
    files.write_tensors(tmp_path / "first", tensors, metadata)
    backwards = (dict(reversed(x.items())) for x in (tensors, metadata))
    files.write_tensors(tmp_path / "second", *backwards)

    data = (tmp_path / "first").read_bytes()
    assert data == (tmp_path / "second").read_bytes()
    assert int.from_bytes(data[:8], "little") % 8 == 0
    with safe_open(tmp_path / "first", "pt") as file:
        assert file.metadata() == metadata
        assert all(torch.equal(file.get_tensor(name), x) for name, x in tensors.items())
