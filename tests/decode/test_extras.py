import runpy
import sys
import types

import pytest
import torch

from lantern_decode import extras
from lantern_decode.errors import MissingLibrary


def test_an_absent_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "bs4", None)
    with pytest.raises(MissingLibrary, match=r"needs bs4 .* 'lantern-kernels\[transformers\]'"):
        extras.need("bs4", "transformers")


@pytest.mark.parametrize(
    ("version", "enough"),
    [("4.45.2", False), ("5.9.0", False), ("5.17.0.dev0", True), ("5.100+a1", True)],
)
def test_an_old_library_names_the_release_to_get(version, enough, monkeypatch):
    library = types.SimpleNamespace(__name__="transformers", __version__=version)
    monkeypatch.setitem(sys.modules, "transformers", library)
    if enough:
        assert extras.need("transformers", "transformers", since="5.17") is library
        return
    message = f"Janus-Pro needs transformers 5.17 or newer, and this is {version}; run pip"
    with pytest.raises(MissingLibrary, match=message), extras.pretrained("Janus-Pro", "5.17"):
        pass


def test_the_decoder_names_the_torch_that_it_needs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.3.1+cu121")
    monkeypatch.delitem(sys.modules, extras.__name__)
    with pytest.raises(MissingLibrary, match=r"needs torch 2.4 or newer, and this is 2.3.1\+cu121"):
        runpy.run_module(extras.__name__)
