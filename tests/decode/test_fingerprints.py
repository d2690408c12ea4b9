"""A checkpoint's fingerprint is cached, and never stale."""

import os

import pytest
import torch
from safetensors.torch import save_file

from lantern_decode.io import fingerprints


@pytest.fixture
def hashed(tmp_path, monkeypatch):
    """Caches any file, and lists the checkpoints that had to be hashed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprints, "_CACHED_FROM", 0)
    monkeypatch.setattr(fingerprints, "_SETTLED_SECONDS", -1)
    calls = []
    of_weights = fingerprints._of_weights
    monkeypatch.setattr(
        fingerprints, "_of_weights", lambda *args: calls.append(args) or of_weights(*args)
    )
    return calls


@pytest.fixture
def path(tmp_path):
    save_file({"weight": torch.arange(2.0**18)}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_second_call_hashes_nothing(path, hashed):
    assert fingerprints.of_checkpoint(path) == fingerprints.of_checkpoint(path.parent)
    assert len(hashed) == 1


def test_any_change_is_seen(path, hashed):
    found = [fingerprints.of_checkpoint(path)]
    before = path.stat()
    with path.open("r+b") as file:  # a byte that is in no sample, with the same size and mtime
        file.seek(5000)
        file.write(b"\1")
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.touch()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    found.append(fingerprints.of_checkpoint(path))
    path.with_name("config.json").write_text('{"rms_norm_eps": 0.1}')
    found.append(fingerprints.of_checkpoint(path))
    assert len(set(found)) == 3


def test_a_file_that_has_just_changed_is_not_cached(path, hashed, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLED_SECONDS", 60)
    os.utime(path, (0, 0))  # as `cp -p` and tar do
    fingerprints.of_checkpoint(path)
    assert not (path.parent / "cache").exists()


def test_a_damaged_or_unwritable_cache_only_costs_time(path, hashed, monkeypatch):
    expected = fingerprints.of_checkpoint(path)
    (entry,) = path.parent.glob("cache/*/*/*")
    entry.write_bytes(b"\xff" + entry.read_bytes()[:5])
    assert fingerprints.of_checkpoint(path) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert fingerprints.of_checkpoint(path) == expected
    assert len(hashed) == 3
