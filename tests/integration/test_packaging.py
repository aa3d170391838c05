"""The package as users install it: in a clean environment, away from the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


def run(*command, cwd, check=True):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done.stdout + done.stderr


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT, cwd=folder)
    return next(folder.glob("multidataset-*.whl"))


@pytest.mark.parametrize("source", [wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_an_installed_package_runs_the_main_job(tmp_path, source):
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/mds"
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    install = ("-m", "pip", "--python", python, "install", "--no-compile", source(tmp_path))
    run(sys.executable, *install, cwd=tmp_path)
    run(python, shutil.copy(ROOT / "examples/main_job.py", tmp_path), cwd=tmp_path)

    (installed,) = tmp_path.glob("env/lib/*/site-packages/mds")
    assert (installed / "py.typed").is_file()
    run(python, "-c", "import mds; mds.MultiDataSet([[1, 2]]).save('a.zarr')", cwd=tmp_path)
    run(command, "report", "a.zarr", "-o", "page.html", cwd=tmp_path)
    assert "features_0" in (tmp_path / "page.html").read_text()
    for code, extra in (("mds.torch", "torch"), ("mds.open('s3://bucket/a.mds')", "s3")):
        message = run(python, "-c", f"import mds; {code}", cwd=tmp_path, check=False)
        assert f'pip install ".[{extra}]"' in message
