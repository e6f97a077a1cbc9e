"""The wheel and the git URL, each installed into a clean environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
#: Top-level directories that install as subpackages. In the checkout, taskzoo/ has a symlink to each.
SUBPACKAGES = ["datasets", "models", "inference"]
UV = [find_uv_bin(), "--quiet"]

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class VirtualEnvironment:
    working_directory: Path

    @property
    def root(self):
        return self.working_directory / "environment"

    def run_command(self, *command, expected_status=0):
        """Return the completed process. It runs outside the checkout, and without PYTHONPATH."""
        defaults = {"JAX_COMPILATION_CACHE_DIR": str(self.working_directory / "compilation_cache")}
        variables = defaults | dict(os.environ) | {"MPLBACKEND": "Agg"}
        variables.pop("PYTHONPATH", None)
        process = subprocess.run(
            command, cwd=self.working_directory, env=variables, capture_output=True, encoding="utf-8"
        )
        assert process.returncode == expected_status, process.stderr
        return process

    def install_package(self, requirement):
        self.run_command(*UV, "venv", "--python", sys.executable, self.root)
        self.run_command(*UV, "pip", "install", "--python", self.root / "bin/python", requirement)


def read_files(directory):
    """Return the content of every file below `directory` by relative path, without bytecode."""
    paths = [path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def copy_source(destination):
    """Copy the project to `destination` without symlinks, as in a clone on Windows."""
    for name in SUBPACKAGES:
        shutil.copytree(ROOT / name, destination / name, ignore=shutil.ignore_patterns("__pycache__"))
    ignore = shutil.ignore_patterns("__pycache__", *SUBPACKAGES)
    shutil.copytree(ROOT / "taskzoo", destination / "taskzoo", ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, destination)


def build_wheel(source):
    subprocess.run([*UV, "build", "--wheel", "--python", sys.executable, "-o", source.parent, source], check=True)
    (wheel,) = source.parent.glob("*.whl")
    return wheel


def build_git_url(source):
    for name in SUBPACKAGES:
        (source / "taskzoo" / name).symlink_to(f"../{name}")
    identity = ["-c", "user.name=taskzoo", "-c", "user.email=taskzoo@localhost"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]):
        subprocess.run(["git", *arguments], cwd=source, check=True)
    return f"git+{source.as_uri()}"


def install_and_verify(build_requirement, directory):
    """Return an environment with `build_requirement(source)` installed, after comparing its files with the source."""
    source = directory / "source"
    copy_source(source)
    expected = {path.removeprefix("taskzoo/"): content for path, content in read_files(source).items() if "/" in path}
    environment = VirtualEnvironment(directory)
    environment.install_package(build_requirement(source))
    shutil.rmtree(source)
    (package_directory,) = environment.root.glob("lib/*/site-packages/taskzoo")
    installed = read_files(package_directory)
    assert installed.keys() == expected.keys()
    assert [path for path in expected if installed[path] != expected[path]] == []
    return environment


def test_the_wheel_runs_the_quick_start_and_the_command_line(tmp_path):
    environment = install_and_verify(build_wheel, tmp_path)
    cells = json.loads((ROOT / "notebooks/1_quick_start.ipynb").read_text("utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    code += "\nprint(tz.__file__, fit.diagnose())"
    output = environment.run_command(environment.root / "bin/python", "-c", code).stdout
    assert output.startswith(str(environment.root))
    assert "Inference worked" in output

    # This is the notebook's first model, so its programs come from the compilation cache.
    command = environment.root / "bin/taskzoo"
    fit = environment.run_command(command, "fit", "radon", "--prior", "task-features", "--out", "results")
    assert "Inference worked" in fit.stdout
    predict = environment.run_command(command, "predict", "results/fit.nc", "radon", "--out", "rows.csv")
    assert "919 predictions" in predict.stdout


def test_the_git_url_installs_the_same_files_and_a_working_command(tmp_path):
    """The installed files equal the wheel's, so a request that stops just before the fit is sufficient."""
    environment = install_and_verify(build_git_url, tmp_path)
    arguments = ["fit", "sleepstudy", "--likelihood", "poisson", "--out", "results"]
    process = environment.run_command(environment.root / "bin/taskzoo", *arguments, expected_status=2)
    assert "180 rows in 18 tasks" in process.stdout
    assert "must hold counts" in process.stderr
