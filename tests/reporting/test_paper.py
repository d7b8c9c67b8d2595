"""The LaTeX tables and the figures, read back from the PDFs that they become."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import matplotlib
import pytest

import tempsae
from tempsae.base.errors import InputError
from tempsae.graph.edge import Edge, Head
from tempsae.reporting import latex
from tests.reporting.records import BEFORE, TESTS

pytestmark = pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler's pdftotext")

# Each label, and what is read from the page. The default font draws an underscore as a rule, which is not read.
LABELS = {
    "\\end{": "\\end{",
    "5% a&b": "5% a&b",
    "x_y": "x y",
    "a\nb\x1b": "a\\nb\\x1b",
    "$z$ #1": "$z$ #1",
    '<"|">': '<"|">',
    "a--b": "a--b",
    "\\input{x}": "\\input{x}",
    "日": "[U+65E5]",
    "🙂": "[U+1F642]",
    "ж": "[U+0436]",
    "«": "[U+00AB]",
    "Straße": "Straße",
    "https://example.org/a_long/path?x=1": "https://example.org/a long/path?x=1",
    "=" * 30: "=" * 30,
}


def text_of(pdf):
    return subprocess.run(["pdftotext", "-raw", pdf, "-"], capture_output=True, check=True, text=True).stdout


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_the_tables_compile_fit_the_page_and_keep_any_text(tmp_path):
    signs = "".join(map(chr, [*range(0x250), *range(0x2010, 0x2030), 0x2423, 0xD800]))
    first = Edge(
        "delayed",
        4001,
        4002,
        3,
        -0.5,
        0.25,
        lag_low=2,
        lag_high=12,
        examples=[replace(BEFORE, target_activation=0)],
        tests=TESTS,
    )
    edges = [
        replace(
            first, supported=False, tests={}, mode=None, doubts=["90% is one phrase."], target_label="a long label " * 8
        )
    ]
    edges += [replace(first, source_label=label) for label in LABELS]
    carried = {"patch": replace(TESTS["patch"], heads=[Head(3, 7, "key", 0.9)], predicts=[" than"])}
    edges += [
        Edge("delayed", 5, 6, 1, 1, 1, source_label="internationalisation", target_label="X7" * 15, tests=carried)
    ]
    edges += [replace(first, source=65535, target=65534, source_layer=11, target_layer=12, lag_high=127)]
    edges += [Edge("instantaneous", 1, 2, 0, 1, 1, target_label=signs[at : at + 8]) for at in range(0, len(signs), 8)]
    (tmp_path / "edges.tex").write_bytes(latex.tables(edges, "Assumed."))
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{edges}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert not re.findall(
        "Overfull.*|Float too large.*|Missing character.*", (tmp_path / "paper.log").read_text("latin-1")
    )
    text = text_of(tmp_path / "paper.pdf")
    expected = [
        *LABELS.values(),
        "2\N{EN DASH}12",
        "not supported",
        "model carries it",
        "90% is one phrase",
        "patch: pass",
        "(to him)",
        "carried by head 3.7 by key; the source raises “than”",
        "Feature Explanation With",
    ]
    squeezed = "".join(text.split())
    assert [words for words in expected if "".join(words.split()) not in squeezed] == []
    assert re.search(r"\b(in|inter|interna|internation|international|internationali)-\n", text)
    assert text.count("4001") == 1 + len(LABELS)


def test_ordinary_words_are_left_whole():
    caption = "The direction of an instantaneous edge is assumed (not identified), as in a comparative."
    assert latex.escaped(caption) == caption


@pytest.mark.filterwarnings("error")
def test_figures_are_vector_and_labels_stay_text(text_run, tmp_path):
    top = tempsae.aggregate(text_run, top=2).edges[0]
    (labels := tmp_path / "labels.json").write_text(json.dumps({top.source: "$\\x{$ 日\n"}))
    with matplotlib.rc_context({"text.usetex": True}):
        out = tempsae.export(text_run, out=tmp_path / "out", format="figures", labels=labels).path
    assert all(f"$\\x{{$ \\u65e5 #{top.source}" in text_of(out / name) for name in ("graph.pdf", "weights.pdf"))
    assert "Reconstruction error" in text_of(out / "training.pdf")
    assert not any(kind in path.read_bytes() for path in out.iterdir() for kind in (b"/Subtype /Image", b"/Type3"))

    (text_run / "log.jsonl").unlink()
    tempsae.export(text_run, out=out, format="figures", top=1)
    assert sorted(path.name for path in out.iterdir()) == ["graph.pdf", "weights.pdf"]
    (out / "training.pdf").write_bytes(b"%PDF mine")
    with pytest.raises(InputError, match="--overwrite"):
        tempsae.export(text_run, out=out, format="figures")
