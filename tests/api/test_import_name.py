"""The package is `tokenmill`, however it is installed, and the name `app` is the user's."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import Distribution
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """A folder with the wheel unpacked in it, as `site-packages` would have it."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    shutil.unpack_archive(next(folder.glob("*.whl")), folder / "site", "zip")
    return folder / "site"


@pytest.fixture(params=["wheel", "editable", "checkout"])
def python(request, tmp_path):
    """Runs Python in a user's folder, or in the checkout, with only one form of the package."""
    if request.param == "editable":
        return lambda *words: run([sys.executable, *words], tmp_path)
    if request.param == "wheel":
        return lambda *words: isolated(request.getfixturevalue("wheel"), tmp_path, *words)
    return lambda *words: isolated(None, ROOT, *words)


def run(command, folder, **variables):
    variables = os.environ | variables
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def isolated(package, folder, *words):
    """`-S` leaves out the `.pth` file through which the checkout is installed."""
    path = [str(each) for each in (package, sysconfig.get_path("purelib")) if each]
    return run([sys.executable, "-S", *words], folder, PYTHONPATH=os.pathsep.join(path))


def test_its_modules_have_its_name(python):
    program = "from tokenmill.contracts import Request; print(Request.__module__)"
    assert python("-W", "error", "-c", program).stdout == "tokenmill.contracts\n"


def test_its_folders_name_is_refused_with_the_right_one():
    assert "imported as `tokenmill`" in isolated(None, ROOT, "-m", "app").stderr


def test_it_runs_as_a_module(python, monkeypatch):
    assert re.fullmatch(r"[\d.]+\n", python("-m", "tokenmill", "--version").stdout)
    monkeypatch.setenv("PORT", "0")  # where nothing can listen
    assert "no answer on port 0" in python("-m", "tokenmill.probe").stderr


@pytest.mark.parametrize("own", ["app.py", "app/__init__.py", "app/main.py"])
@pytest.mark.parametrize("python", ["wheel", "editable"], indirect=True)
def test_a_users_own_app_stays_theirs(python, tmp_path, own):
    (tmp_path / own).parent.mkdir(exist_ok=True)
    (tmp_path / own).write_text("print('theirs')")
    module = "app.main" if "main" in own else "app"
    result = python("-c", f"import tokenmill.cli, {module}; tokenmill.cli.run(['--version'])")
    assert re.fullmatch(r"theirs\n[\d.]+\n", result.stdout), result.stderr


@pytest.mark.parametrize("own", ["app.py", "app/__init__.py", "app/cli.py"])
@pytest.mark.parametrize("python", ["wheel", "editable"], indirect=True)
def test_the_command_is_ours_beside_a_users_app(python, wheel, tmp_path, own):
    (tmp_path / own).parent.mkdir(exist_ok=True)
    (tmp_path / own).write_text("raise SystemExit('the wrong app')")
    (script,) = Distribution.at(next(wheel.glob("*.dist-info"))).entry_points
    result = python("-c", f"from {script.module} import {script.attr} as run; run()", "--version")
    assert re.fullmatch(r"[\d.]+\n", result.stdout), result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_documented_programs_run_from_a_wheel_beside_an_app(wheel, tmp_path, page):
    (tmp_path / "app.py").write_text("raise SystemExit('the wrong app')")
    programs = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    in_process = [each for each in programs if "from tokenmill" in each]
    result = isolated(wheel, tmp_path, "-c", "\n".join(in_process))
    assert (result.returncode, "Guten Morgen." in result.stdout) == (0, True), result.stderr
