import json
import shlex
from typing import NamedTuple

import pytest

from mds.cli import main
from tests.support import speech


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MDS_TRACEBACK", "")
    speech().save("a.mds", sync=False)
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(line, *more, code=0):
        result = Result(main([*shlex.split(line), *more]), *capsys.readouterr())
        assert result.code == code, result
        assert "unexpected" not in result.err
        return result

    return run
