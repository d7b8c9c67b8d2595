"""A wheel and a git install, each in a clean environment outside the checkout. Both need the network."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_a_clean_install_runs_the_quickstart_and_synth(tmp_path, kind):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    source = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (source,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints-dev.txt", source)
    assert json.loads(run("venv/bin/tempsae", "synth", "--dim", "3", "--json"))["m_f1"] == 1
    folder = run("venv/bin/tempsae", "run", "quickstart", "--set", "extract.tokens=10k", "--set", "train.tokens=30k")
    assert (tmp_path / folder.strip() / "report.html").stat().st_size > 50_000
