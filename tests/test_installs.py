"""What an install holds. The clean ones, outside the checkout, need the network."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("tempsae/**/__init__.py")}
    assert set(listed) == found | {"tempsae_cli", "tempsae_recipes"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_a_clean_install_runs_the_readmes_recipes_and_synth(tmp_path, kind):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    source = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (source,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints-dev.txt", source)
    assert json.loads(run("venv/bin/tempsae", "synth", "--dim", "3", "--json"))["m_f1"] == 1
    for recipe, tokens in (("quickstart", "10k"), ("circuit", "60k")):
        small = ("--set", f"extract.tokens={tokens}", "--set", "train.tokens=30k")
        folder = run("venv/bin/tempsae", "run", recipe, *small)
        assert (tmp_path / folder.strip() / "report.html").stat().st_size > 50_000
