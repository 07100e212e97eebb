import shutil

import pytest

from densenas.cli.app import execute

from commands import TINY, Result, write_pictures


@pytest.fixture
def densenas(capfd, monkeypatch, tmp_path):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capfd.readouterr()
        return Result(execute(list(map(str, arguments))), *capfd.readouterr())

    return call


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("data") / "pictures")


@pytest.fixture(scope="session")
def _finished(tmp_path_factory, pictures):
    run = tmp_path_factory.mktemp("finished") / "run"
    arguments = ["run", *TINY, "--budget", "50%", "--data", pictures, "--run", run, "--crops"]
    assert execute(list(map(str, arguments))) == 0
    return run


@pytest.fixture
def run(_finished, tmp_path):
    """A finished run, moved to runs/first."""
    return shutil.copytree(_finished, tmp_path / "runs" / "first")
