"""Every `tempsae` command in the README and the manual parses, and runs on a tiny model.

The tiny model lies in a Hub cache under the real names, so a command changes only in its text and its sizes. What
needs more than one machine or the network is replaced: Slurm's index is 0, torchrun is left off, the Pile is a local
file, Gemma Scope is a tiny SAE, and the explainer is a mock. `tests/fit/test_distributed.py` covers torchrun itself.
"""

import io
import json
import re
import shlex
import shutil
from pathlib import Path
from string import Template

import numpy as np
import pytest
from tempsae_cli import flags
from tempsae_cli.main import invoke

import tempsae
from tempsae.settings.registry import COMMANDS
from tests import tiny
from tests.features.mock_server import serving
from tests.lm import families

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = ("tutorial.md", "tutorial-tags.md")  # test_docs.py runs these, and checks what they find

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
TRAINING = ["train.latents=96", "train.topk=4", "train.tau=8", "train.tokens=8k"]
EXTRACTION = ["extract.data=corpus.jsonl", "extract.tokens=10k", "extract.context=32"]
PAPER = [*EXTRACTION, *TRAINING, "extract.layer=2", "probe.data=corpus.jsonl", "probe.prompts=20", "aggregate.top=2"]
RECIPES = {
    "quickstart": [*EXTRACTION, *TRAINING, "aggregate.top=2"],
    "circuit": [*EXTRACTION, *TRAINING, "aggregate.top=2", "circuit.firings=8", "circuit.context_tokens=512"],
    "seeds.yaml": [*EXTRACTION, *TRAINING, "aggregate.top=2"],
    "paper": PAPER,
    "paper-grid": [*PAPER, "train.beta=0.1"],
    "gemma-scope": [*EXTRACTION, "extract.sae=my-sae", "train.keep=4"],
    "synth-fixed": ["synth.steps=20"],
    "synth-scaling": ["synth.steps=20", "grid.synth.dim=[4, 8]"],
}
SIZES = {
    "extract": {"--tokens": "10k", "--context": "32"},
    "train": {"--latents": "96", "--topk": "4", "--tokens": "8k"},
    "circuit": {"--firings": "8", "--context-tokens": "512"},
    "aggregate": {"--top": "2"},
    "intervene": {"--samples": "8"},
    "attribute": {"--top": "2"},
    "synth": {"--dim": "3", "--samples": "200k", "--min-mcc": "0.9"},
}


def blocks(page, language):
    return [code for kind, code in BLOCK.findall(page.read_text()) if kind == language]


def lines(page):
    """Those of its shell blocks that call tempsae, and then the commands in its sentences and tables."""
    shell = "".join(blocks(page, "bash")).replace("|\n", "|").splitlines()
    inline = re.findall(r"`(tempsae [^`]+)`", BLOCK.sub("", page.read_text()))
    return [line for line in shell if "tempsae " in line] + inline


def stages(line):
    """The variable that the line sets, if any, and the arguments of each command in its pipe."""
    assignment = re.fullmatch(r"(\w+)=\$\((.*)\)", line)
    words = [shlex.split(stage, comments=True) for stage in (assignment[2] if assignment else line).split(" | ")]
    return assignment and assignment[1], [stage[stage.index("tempsae") + 1 :] for stage in words]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses(page):
    assert not re.search(r"^ +(\S+ )?tempsae ", BLOCK.sub("", page.read_text()), re.MULTILINE), "use a bash block"
    names = {"SLURM_ARRAY_TASK_ID": 0, "EDGE": "1/2:3/4", "OPEN": 1, "CLOSE": 2, "MARKER": "3/4"}
    for line in lines(page):
        for arguments in stages(Template(line).safe_substitute(names))[1]:
            request = flags.parse(arguments)
            COMMANDS[request.command].settings(**request.values)


def small(arguments):
    arguments = ["corpus.jsonl" if word == "pile" else word for word in arguments]
    name = arguments[0]
    if name == "run":
        return [*arguments, *(f"--set={change}" for change in RECIPES[arguments[1]])]
    if {"--from-array", "ica"} & set(arguments) or (name == "train" and "--sae" in arguments):
        return arguments
    text = ["--data=corpus.jsonl"] if name == "extract" and "--data" not in arguments else []
    return [*arguments, *text, *(f"{flag}={value}" for flag, value in SIZES.get(name, {}).items())]


def write_inputs():
    """The files that the pages name, in the working folder."""
    domains = ("legal", "wiki")
    records = [{"text": text, "domain": domains[i % 2]} for i, text in enumerate(tiny.documents(200))]
    Path("corpus.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    Path("seeds.yaml").write_text(blocks(ROOT / "docs/running.md", "yaml")[0])
    pairs = [f"A {word} and cats,A {word} and a cat,run,runs\n" for word in "abcdefghijkl"]
    Path("pairs.csv").write_text(blocks(ROOT / "docs/prompts.md", "csv")[0] + "".join(pairs))


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """A folder with those files and the tiny model, and a run and a circuit of the recipes for pages to start from."""
    folder = tmp_path_factory.mktemp("manual")
    for model, branch in (("70m", "main"), ("70m", "step1000"), ("160m", "main")):
        commit = ("1" if branch == "main" else "2") * 40
        snapshot = families.cached(folder / "hub", f"EleutherAI/pythia-{model}-deduped", branch, commit)
        tiny.save_network(snapshot, tiny.network("gpt_neox", seed=len(branch), num_hidden_layers=4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "hub"))
        (folder / "start").mkdir()
        patch.chdir(folder / "start")
        write_inputs()
        tempsae.run("quickstart", set=RECIPES["quickstart"], out="quickstart")
        tempsae.run("circuit", set=RECIPES["circuit"], out="circuit")
        tempsae.export("quickstart/run", out="my-sae")
        generator = np.random.default_rng(0)
        np.save("x.npy", generator.laplace(size=(200, 50, 3)).cumsum(1).astype(np.float32))
        yield folder / "start"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if lines(page) and page.name not in TUTORIALS], ids=lambda page: page.name
)
def test_every_command_runs(page, workplace, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(workplace, tmp_path / "work"))
    names = {"RUN": "quickstart/run", "CIRCUIT": "circuit/run", "EDGE": "1/2:3/4", "SLURM_ARRAY_TASK_ID": 0}
    with serving(lambda data: "yes") as server:
        for line in lines(page):
            line = re.sub(r"http://\S+", server.url, line)
            variable, pipe = stages(Template(line).safe_substitute(names))
            printed = ""
            for arguments in pipe:
                monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(printed.encode())))
                code = invoke(small(arguments))
                printed, messages = capsys.readouterr()
                assert code == 0, (arguments, messages[-1500:])
            names |= {variable: printed.strip()} if variable else {}
    if page.name == "README.md":
        assert r"\toprule" in Path("tables/edges.tex").read_text() and tempsae.probe("run").edges
