"""The package as users get it: what importing it gives, and installs from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import parigrad as pg

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_loads_no_heavy_dependency():
    loaded = run(sys.executable, "-c", "import sys, parigrad; print(*sys.modules)").split()
    assert not {"typer", "rich", "safetensors", "gguf", "llvmlite", "cuda", "torch", "pytest"} & set(loaded)


def test_all_lists_the_public_names_and_no_internal_package():
    assert all(hasattr(pg, name) for name in pg.__all__)  # Some are imported on first use.
    values = {name for name, value in vars(pg).items() if name[0] != "_" and not isinstance(value, type(pg))}
    values |= {"__array_api_version__", "__array_namespace_info__"}  # The Array API standard's.
    assert (
        set(pg.__all__)
        == values | {"distributed", "fft", "linalg", "models", "nn", "optim", "random", "testing", "tree"}
        == set(dir(pg)) - {"__version__"}
    )
    assert pg.array is pg.asarray


@pytest.mark.skipif(not os.environ.get("PARIGRAD_TEST_FULL"), reason="installs every dependency anew: make test-full")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_trains_with_no_compiler(tmp_path, source):
    project, pip = tmp_path / "project", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT / "src", project / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, project)
        (requirement,) = tmp_path.glob("parigrad-*-py3-none-any.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
            run(*git, *step)
        requirement = f"git+{project.as_uri()}"
    venv.create(tmp_path / "env", symlinks=os.name != "nt")
    run(*pip, "--python", tmp_path / "env", "install", "--no-compile", "--only-binary", ":all:", requirement)
    shutil.rmtree(project / "src")

    scripts = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    environment = os.environ | {"PATH": str(scripts), "PYTHONPATH": "", "PARIGRAD_CACHE_DIR": str(tmp_path / "cache")}
    job = [scripts / "parigrad", "train", "--steps", "20", "--device", "cpu", "--json"]
    first, *_, last = map(json.loads, run(*job, env=environment, cwd=tmp_path).splitlines())
    assert last["val_loss"] < first["loss"] - 1
    assert (tmp_path / last["out"] / "model.safetensors").is_file()
