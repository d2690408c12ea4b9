"""A user's own code, named as `file.py:name`. No stored file can name any."""

import os
import sys
from pathlib import Path
from types import ModuleType

from ..errors import BadValue
from ..io import fingerprints
from ..method import Own


def _module(path: Path, fingerprint: str) -> ModuleType:
    name = f"lantern_plugin_{fingerprint}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(path)
        sys.path.append(str(path.parent))  # so that it can import its neighbors, as a script can
        sys.modules[name] = module  # dataclasses look there
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def load_own(given: str) -> Own:
    """Runs the file of `file.py:name`, and returns that draft, rule or score.

    A run knows it as name@fingerprint, which changes when the file is edited, and not when it
    is moved.
    """
    file, _, name = given.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise BadValue(f"{given}: name your own as file.py:name")
    path = Path(os.path.expanduser(file)).resolve()
    (fingerprint,) = fingerprints.of_files([path])
    if fingerprint is None:
        raise BadValue(f"{given}: {file} does not exist or cannot be read")
    value = getattr(_module(path, fingerprint), name, None)
    if value is None:
        raise BadValue(f"{given}: {file} defines no {name}")
    return Own(f"{name}@{fingerprint[:8]}", value)
