import pytest

from lantern_decode.cli.main import main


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
