"""Reading, overriding and planning recipes. No step is run."""

import re
from pathlib import Path

import pytest

from tempsae import InputError
from tempsae.pipeline.recipe import read_recipe
from tempsae.pipeline.sweep import plan
from tempsae.settings.recipe import RunSettings, shipped_recipes

BASE = "extract:\n  model: gpt2\ntrain:\n"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planned(content, *overrides, **flags):
    source = content
    if content not in shipped_recipes():
        source = "my.yaml"
        Path(source).write_bytes(content if isinstance(content, bytes) else content.encode())
    return plan(read_recipe(source, overrides), RunSettings(source, **flags))


def steps(content, *overrides, **flags):
    (job,) = planned(content, *overrides, **flags).jobs
    return job.steps


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_is_valid(name):
    assert planned(name).jobs


def test_the_paper_recipe_is_a_point_of_the_paper_grid():
    main = steps("paper")
    train = main["train"]
    assert (main["extract"].layer, main["extract"].tokens, train.tokens) == (8, 50_000_000, 50_000_000)
    assert (train.latents, train.topk, train.tau, train.seed) == (3072, 25, 20, 123)
    assert (train.alpha, train.beta, train.lr, train.weight_decay) == (0.1, 0.01, 0.01, 1e-4)
    jobs = planned("paper-grid").jobs
    assert len({job.path for job in jobs}) == 108
    assert len({job.steps["train"].store for job in jobs}) == 1
    essentials = [{name: step.essential() for name, step in job.steps.items() if name != "report"} for job in jobs]
    assert essentials.count({name: step.essential() for name, step in main.items() if name != "report"}) == 1


def test_one_override_swaps_the_sae_of_both_steps():
    swapped = steps("gemma-scope", "extract.sae=local")
    assert swapped["extract"].sae == swapped["train"].sae == "local"
    assert steps("gemma-scope", "train.sae=null", "keep=~")["train"].sae is None


def test_the_documented_example_is_valid():
    page = (Path(__file__).parents[2] / "docs" / "running.md").read_text()
    jobs = planned(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]).jobs
    assert [job.path.name for job in jobs] == ["seed-123", "seed-456", "seed-789"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_as_people_write_them(encoding, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("déjà vu.txt", "2024-01-01"):
        Path(name).touch()
    content = """\
train: {weight-decay: 1e-4, tokens: 50_000_000, topk: 010, tau: ~, refit: no}
extract:
  model: gpt2
  tokens: 50M
  layer: ~
  data: &text [~/déjà vu.txt, 2024-01-01]
probe: {data: *text}
"""
    read = steps(content.replace("\n", "\r\n").encode(encoding))
    train, extract = read["train"], read["extract"]
    assert list(read) == ["extract", "train", "probe"]
    assert (train.weight_decay, train.topk, train.tau, train.refit) == (1e-4, 10, 20, False)
    assert (extract.tokens, train.tokens, extract.layer) == (50_000_000, 50_000_000, None)
    assert extract.data == read["probe"].data == (str(tmp_path / "déjà vu.txt"), "2024-01-01")


ALIAS_BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(9)
)
REFUSED = [
    (BASE + "  topkk: 3", "line 4: train has no setting 'topkk'. Did you mean 'topk'?"),
    (BASE + "  threshold: 3", "It belongs to probe."),
    (BASE + "topk: 3", "line 4: 'topk' is not a section of a recipe. Indent it under train."),
    (BASE + "evaluate:", "Did you mean 'eval'?"),
    (
        BASE + "  batch_size: 1\n  batch-size: 2",
        "line 5: 'batch-size' is given twice (first at my.yaml, line 4)",
    ),
    (BASE + "train:", "'train' is given twice"),
    (BASE + "  topk: many", "line 4: train.topk must be a whole number"),
    (BASE + "  topk: {a: 1}", "train.topk cannot hold"),
    (BASE + "  topk:3", "train must hold `key: value`"),
    (BASE + "\ttopk: 3", "line 4: this is not valid YAML"),
    (BASE + "  out: ../elsewhere", "cannot set train.out"),
    (BASE + "  store: other", "cannot set train.store"),
    (BASE + "  trust-remote-code: true", "cannot set train.trust_remote_code"),
    (BASE + "grid: {train.overwrite: [true]}", "cannot set train.overwrite"),
    (BASE + "  seed: !!python/object/apply:os.mkdir [made]", "cannot use !!python/object/apply:os.mkdir"),
    (BASE + "  tau: 128", "train.tau 128 is not below extract.context 128"),
    (BASE + "aggregate: {min_lag: 21}", "is above train.tau 20"),
    (BASE + "probe: {data: absent.txt}", "probe.data absent.txt: there is no such file"),
    (BASE + "report: {labels: absent.csv}", "report.labels is absent.csv"),
    (BASE + "grid: {train.latents: [64, 8]}", "at train.latents=8: train.topk 25 is above train.latents 8"),
    (BASE + "grid: {train.tokens: [1k, 1000]}", "lists a value twice"),
    (BASE + "grid: {train.seed: [1], seed: [2]}", "are the same setting"),
    (BASE + "grid: {train.seed: 1}", "must be a list"),
    (BASE + "grid: {probe.top: [1]}", "has no probe step"),
    (BASE + f"grid: {{seed: {list(range(100))}, topk: {list(range(11))}}}", "1,100 points"),
    (BASE + "synth:", "no other step"),
    ("train: {model: gpt2, data: '-'}\ngrid: {seed: [1, 2]}", "standard input can be read only once"),
    ("train:", "nothing to train on"),
    ("extract: {model: gpt2}\nprobe:", "probe needs a run"),
    ("description: nothing", "has no steps"),
    ("", "is not a recipe"),
    ("description: é".encode("cp1252"), "Save it as UTF-8"),
    ("#" * 256_001, "over 256 kB"),
    ("a: " + "[" * 5000, "more than 8 deep"),
    ("a: &a [*a]", "more than 8 deep"),
    (ALIAS_BOMB, "10,000 values"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refusals_name_the_cause_and_write_nothing(content, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        planned(content)
    assert [path.name for path in tmp_path.iterdir()] == ["my.yaml"]


def test_a_mistyped_name_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'quickstart'"):
        read_recipe("quickstrat")


def test_overrides():
    Path("a #1.txt").touch()
    changed = steps(
        "paper",
        "topk=32",
        "probe.data=[]",
        "eval=false",
        "intervene.top=5",
        "extract.data=*#1.txt",
        "layer=null",
    )
    assert list(changed) == ["extract", "train", "aggregate", "probe", "intervene", "report"]
    assert (changed["train"].topk, changed["probe"].data, changed["intervene"].top) == (32, (), 5)
    assert (changed["extract"].data, changed["extract"].layer) == (("*#1.txt",), None)
    assert len(planned("paper-grid", "train.seed=1").jobs) == 36
    assert len(planned("paper-grid", "grid=false", "grid.train.seed=[1, 2]").jobs) == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tokens=1k", "Write extract.tokens or train.tokens"),
        ("trian.topk=1", "Did you mean 'train'"),
        ("train.topk", "write KEY=VALUE"),
        ("extract.data=", "write KEY=VALUE"),
        ("train.topk=-1", "--set train.topk=-1: train.topk must be at least 0"),
        ("out=x", "Give --out"),
    ],
)
def test_bad_overrides(override, message):
    with pytest.raises(InputError, match=message):
        planned("paper", override)


def test_the_default_folder_changes_only_with_what_is_trained():
    default = planned("quickstart").out
    assert default.parent == Path("runs") and default.name.startswith("quickstart-")
    assert planned("quickstart", "probe.threshold=1", "intervene=true", "checkpoint_every=7").out == default
    assert planned("quickstart", "train.seed=7").out != default
    assert planned("paper", "train.beta=null").out == planned("paper").out


def test_a_grid_may_vary_a_list_of_numbers():
    jobs = planned("paper", "grid.aggregate.source=[1, 2]").jobs
    assert [(job.path.name, job.steps["aggregate"].source) for job in jobs] == [("source-1", (1,)), ("source-2", (2,))]


def test_grid_folders_are_distinct_and_inside_out():
    models = ["../../a", "a", "A", "x/" * 200 + "a", "y/" + "x/" * 200 + "a"]
    grid = f"grid: {{extract.model: {models}, extract.batch_size: [8, 16], train.seed: [1, 2]}}"
    jobs = planned(BASE + grid, out="out").jobs
    runs, stores = {job.path for job in jobs}, {job.steps["extract"].out for job in jobs}
    assert len({str(run).lower() for run in runs}) == 20 and len(stores) == 5
    assert all(Path(path).parent == Path("out") and len(Path(path).name) < 200 for path in runs | stores)
