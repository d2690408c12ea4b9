import pytest
import torch
from safetensors import safe_open

from lantern_decode.io import files


@pytest.mark.parametrize("text", ["", "a", '海边 "x"\\\n\x00\x7f'])
def test_tensors_and_metadata_read_back(text, tmp_path):
    tensors = {"b": torch.arange(6, dtype=torch.int16)[::2], "a": torch.ones(2, 1).double()}
    files.write_tensors(tmp_path / "file", tensors, {"key": text})
    with safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata() == {"key": text}
        assert all(torch.equal(file.get_tensor(name), x) for name, x in tensors.items())


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    files.write_text(tmp_path / "file", "old")
    with pytest.raises(KeyboardInterrupt), files.replacing(tmp_path / "file") as partial:
        partial.write_text("ne")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
