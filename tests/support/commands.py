"""Fixtures that run the command line, and fetch what it needs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SMALL_T5 = ("google/flan-t5-small", "google-t5/t5-small")  # each 512 wide


def records(folder):
    """The lines of a run's results.jsonl."""
    return [json.loads(line) for line in Path(folder, "results.jsonl").read_text().splitlines()]


def saved_model(folder, **options):
    """What `support.models.save` wrote, as a command loads it: on a GPU if there is one."""
    from lantern_decode import load_model

    return load_model(folder / "gpt.pt", vq=folder / "vq.pt", grid=4, heads=2, **options)


@pytest.fixture(scope="session")
def hub():
    """Returns the first of some hub models whose files can be had, and skips if none can."""
    from lantern_decode.io.checkpoints import locate

    def fetch(*names):
        reasons = []
        for name in names:
            try:
                locate(name)
                return name
            except FileNotFoundError as error:
                reasons.append(str(error))
        pytest.skip(" ".join(reasons))

    return fetch


@pytest.fixture
def lantern(capsys):
    """Runs the command in this process. Returns what it printed, or its one line of complaint."""
    from lantern_decode.cli.main import main

    def run(*arguments, fails=False):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        output, errors = capsys.readouterr()
        assert status == int(fails), errors
        assert not fails or errors.count("\n") == 1, errors
        return errors if fails else output + errors

    return run


@pytest.fixture
def torchrun():
    def run(*arguments):
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
        ]
        command = [*launch, "--nproc-per-node=2", "-m", "lantern_decode", *map(str, arguments)]
        if torch.cuda.device_count() == 1:  # each process would want a GPU of its own
            command += ["--device", "cpu"]
        subprocess.run(command, check=True, timeout=300)

    return run
