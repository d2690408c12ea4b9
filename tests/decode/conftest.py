import pytest

from lantern_decode.cli.main import main
from lantern_decode.evaluation import charts
from lantern_decode.jobs import model_files


@pytest.fixture
def failing(capsys):
    """Runs a command that fails after it has begun to print. Returns its standard error."""

    def run(*arguments):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == 1
        errors = capsys.readouterr().err
        assert errors.splitlines()[-1].startswith(f"lantern {arguments[0]}: "), errors
        return errors

    return run


@pytest.fixture
def no_weights(monkeypatch):
    """Call it, and from then on a job may neither fetch nor load a model's weights."""

    def forbidden(*_, **__):
        pytest.fail("the weights were read before the refusal")

    def forbid():
        monkeypatch.setattr(model_files, "load_model", forbidden)
        monkeypatch.setattr(model_files.RunModel, "fingerprints", property(forbidden))

    return forbid


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing them takes longer than a tiny sweep."""
    for name in ("trade_off", "acceptance", "ambiguity"):
        monkeypatch.setattr(charts, name, lambda *_: None)


@pytest.fixture
def clip(tmp_path):
    from support import encoders  # most tests are spared transformers

    return encoders.clip(tmp_path)
