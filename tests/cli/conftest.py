import json

import pytest

from relvit_keras.cli.main import main


@pytest.fixture
def relvit(capsys):
    """Run a command here. Returns its parsed output with --json, and else all that it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        actual = main(list(map(str, arguments)))
        output, errors = capsys.readouterr()
        assert actual == status, errors
        return json.loads(output) if "--json" in arguments else output + errors

    return run
