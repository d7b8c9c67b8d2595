"""The selected edges as booktabs tables. They need no other package, and no font beyond LaTeX's own."""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby

from tempsae.graph.edge import CARRIED, FINDINGS, OF_THE_TEXT, WRITTEN, Edge
from tempsae.reporting import story
from tempsae.reporting.spelling import label_authors, visible
from tempsae.version import __version__

SIGNATURE = "% Written by tempsae "
_PREAMBLE = r"""
% \input this file in a document that has \usepackage{booktabs}.
% \codepoint{HEX}{CHARACTER} sets a character that the font may lack. If yours has them all, define it first as
% \newcommand{\codepoint}[2]{#2}.
\providecommand{\codepoint}[2]{%
  \ifnum0\ifdefined\Uchar\iffontchar\font"#1 1\fi\fi=1 #2\else\allowbreak\mbox{\scriptsize[U+#1]}\allowbreak\fi}
"""

_SIGNS = {character: "\\" + character for character in "#$%&_{}"} | {
    character: f"\\{name}{{}}"
    for character, name in {
        "\\": "textbackslash",
        "^": "textasciicircum",
        "~": "textasciitilde",
        "<": "textless",
        ">": "textgreater",
        "|": "textbar",
        "\N{EN DASH}": "textendash",
        "\N{EM DASH}": "textemdash",
        "\N{LEFT SINGLE QUOTATION MARK}": "textquoteleft",
        "\N{RIGHT SINGLE QUOTATION MARK}": "textquoteright",
        "\N{LEFT DOUBLE QUOTATION MARK}": "textquotedblleft",
        "\N{RIGHT DOUBLE QUOTATION MARK}": "textquotedblright",
        "\N{HORIZONTAL ELLIPSIS}": "dots",
        "\N{OPEN BOX}": "textvisiblespace",
        "\N{DAGGER}": "dag",
        "'": "textquotesingle",
        "`": "textasciigrave",
        "°": "textdegree",
        "§": "S",
        **{"ß": "ss", "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L"},
    }.items()
}
_SIGNS['"'] = r"\texttt{\char34}"  # the default roman font has no straight double quote
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)

_LONG = 9  # characters of a word that a narrow column may have to break
_ORDINARY = re.compile(r"[A-Za-z][a-z]{0,23}")
# Where a word may break, with a hyphen and without. The text's own control characters are spelled out by then.
_HYPHEN, _BREAK = "\x01", "\x02"
_MARKS = {_HYPHEN: "\\-", _BREAK: "\\penalty999\\hspace{0pt}"}

_WIDTHS = {"label": 0.17, "evidence": 0.16, "context": 0.25}  # of the line
_LINE = 75  # characters across the narrowest page in common use, to guess a row's height
_BESIDE = 12  # characters of ids and lags, for which those widths leave room
_PAGE = 40  # lines in one table; the rest continues in another
_BEFORE, _AFTER = 24, 12  # characters of context


def escaped(text: str) -> str:
    """LaTeX that prints `text`. A control character is spelled out, as in a Python string."""
    shown = visible(unicodedata.normalize("NFC", text))
    shown = re.sub(rf"\S{{{_LONG},}}", lambda word: _breakable(word[0]), shown)
    shown = "".join(_MARKS.get(character) or _character(character) for character in shown)
    if re.match(rf"[A-Za-z]{{{_LONG}}}", shown):  # TeX hyphenates only a word that follows a space
        shown = "\\hspace{0pt}" + shown
    return re.sub(r"([-,])(?=\1)", r"\\mbox{\1}", shown)  # no dash from two hyphens, or quote from two commas


def _breakable(word: str) -> str:
    """TeX hyphenates ordinary words itself. An address or a row of signs would run into the next column."""

    def hyphenated(run: re.Match[str]) -> str:
        return run[0] if _ORDINARY.fullmatch(run[0]) else _HYPHEN.join(re.findall(r".{4}(?:.{1,2}$)?|.+", run[0]))

    if re.fullmatch(rf"\W?{_ORDINARY.pattern}\W{{0,2}}", word):
        return word
    word = re.sub(r"(?<=..[\W_])(?=...)", _BREAK, word)
    return re.sub(rf"[A-Za-z0-9]{{{_LONG},}}", hyphenated, word)


def _character(character: str) -> str:
    if character.isascii() or character in _SIGNS:
        return _SIGNS.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"\\codepoint{{{ord(character):04X}}}{{{character}}}"


def tables(edges: Sequence[Edge], direction: str, group: str | None = None, against: str | None = None) -> bytes:
    """One table of delayed edges and one of instantaneous edges, each continued as often as it needs."""
    key = "In each context the source is in bold and the target is underlined."
    if any(edge.weight < 0 for edge in edges):
        key += " For a negative edge, the underline is where the target stays silent."
    found = {edge.finding for edge in edges if edge.lag}
    for finding in (CARRIED, WRITTEN, OF_THE_TEXT):
        key += f" \\emph{{{finding.capitalize()}}}: {FINDINGS[finding]}" if finding in found else ""
    scope = f" in {escaped(group)} text" if group else ""
    scope += f" against {escaped(against)} text" if against else ""
    captions = {
        "delayed": f"Time-delayed relations{scope}, with their lags in tokens. {key}",
        "instantaneous": f"Instantaneous relations{scope}. {escaped(direction)}",
    }
    floats = []
    for kind, caption in captions.items():
        own = [edge for edge in edges if edge.kind == kind]
        caption = f"{caption} {escaped(label_authors(own))}".rstrip()
        for number, page in enumerate(_pages(own)):
            title = f"{caption}}}\n\\label{{tab:tempsae-{kind}" if not number else f"More {kind} relations."
            floats.append(("\\clearpage\n" if number else "") + _table(page, title, kind == "delayed"))
    return document(floats)


def document(floats: Sequence[str]) -> bytes:
    return "\n".join([f"{SIGNATURE}{__version__}{_PREAMBLE}", *floats]).encode()


def _widths(edges: list[Edge]) -> dict[str, float]:
    """Labels and contexts give up the room that long ids and lags take."""
    columns = zip(*((edge.source_name, edge.target_name, edge.lags) for edge in edges), strict=True)
    taken = max(0, sum(max(4, *map(len, column)) for column in columns) - _BESIDE) / _LINE
    return _WIDTHS | {name: _WIDTHS[name] - taken / 3 for name in ("label", "context")}


def _pages(edges: list[Edge]) -> list[list[Edge]]:
    pages: list[list[Edge]] = []
    used, widths = math.inf, _widths(edges)
    for edge in edges:
        cells = [
            (visible(edge.source_label or ""), "label"),
            (visible(edge.target_label or ""), "label"),
            (re.sub(" +", " ", visible("".join(text for text, _ in _context(edge)))), "context"),
        ]
        # A character outside ASCII may be printed as its code point.
        wrapped = (sum(1 if one.isascii() else 12 for one in text) / (_LINE * widths[column]) for text, column in cells)
        evidence = sum(1 + (len(line) > 13) for line in _evidence(edge))
        lines = 0.5 + math.ceil(max(*wrapped, evidence, 1))
        lines += sum(math.ceil(len(note) / _LINE) for note in (_mechanism(edge), _doubts(edge)))
        if used + lines > _PAGE:
            pages.append([])
            used = 0
        pages[-1].append(edge)
        used += lines
    return pages


def _table(edges: list[Edge], title: str, delayed: bool) -> str:
    label, evidence, context = (f"p{{{width:.3f}\\linewidth}}" for width in _widths(edges).values())
    first, second = ("Feature", "With") if edges[0].is_of_m else ("From", "To")
    heads = [first, "Explanation", second, "Explanation", *["Lags"] * delayed, "Evidence", "Context"]
    rows = []
    for edge in edges:
        cells = [
            edge.source_name,
            "\\raggedright " + escaped(edge.source_label or ""),
            edge.target_name,
            "\\raggedright " + escaped(edge.target_label or ""),
            *[edge.lags.replace("-", "--")] * delayed,
            "\\raggedright " + "\\par ".join(_evidence(edge)),
            "\\raggedright " + _marked(_context(edge)),
        ]
        row = " & ".join(cells) + " \\tabularnewline"
        for style, note in (("", _mechanism(edge)), ("\\itshape", _doubts(edge))):
            if note:
                cell = f"\\raggedright\\scriptsize{style} {escaped(note)}"
                row += f"\n& \\multicolumn{{{len(heads) - 1}}}{{p{{0.85\\linewidth}}}}{{{cell}}} \\tabularnewline"
        rows.append(row)
    columns = f"r{label}r{label}{'c' * delayed}{evidence}{context}"
    return floating(title, columns, heads, "\n\\addlinespace\n".join(rows))


def floating(title: str, columns: str, heads: Sequence[str], body: str) -> str:
    lines = [
        "\\begin{table}[tp]",
        f"\\caption{{{title}}}",
        "\\smallskip\\centering\\footnotesize\\setlength{\\tabcolsep}{2.5pt}",
        f"\\begin{{tabular}}{{@{{}}{columns}@{{}}}}",
        "\\toprule",
        " & ".join(heads) + " \\tabularnewline",
        "\\midrule",
        body,
        "\\bottomrule",
        "\\end{tabular}",
        "\\end{table}\n",
    ]
    return "\n".join(lines)


def _evidence(edge: Edge) -> list[str]:
    lines = ["negative"] * (edge.weight < 0) + [edge.finding]
    if "eval" in edge.needs_retest:
        lines.append("needs a new eval")
    if edge.counterparts and edge.recurrence:
        lines.append(edge.recurrence)
    return lines + [f"{mode}: {edge.standing(mode)}" for mode in edge.tests]


def _mechanism(edge: Edge) -> str:
    head = story.carrier(edge)
    return "; ".join(filter(None, [head and f"carried by {head}", story.prediction(edge)]))


def _doubts(edge: Edge) -> str:
    return "; ".join(doubt.rstrip(".") for doubt in edge.doubts)


def _marked(pieces: list[tuple[str, str]]) -> str:
    """No line breaks within an underline, so one may break beside a mark, unless that is inside a word."""
    written, last = "", " "
    for text, opening in pieces:
        word = text.lstrip(" ") or text
        if word != text:
            written += " "
        elif not (last == " " or (last + text[0]).isalnum()):
            written += _MARKS[_BREAK]
        written += opening + escaped(word) + "}" * opening.count("{")
        last = text[-1]
    return written


def _context(edge: Edge) -> list[tuple[str, str]]:
    """The best passage around the two tokens, in pieces, each with the commands that mark it."""
    if not (example := next(iter(edge.examples), None)):
        return []
    spans = {"\\textbf{": example.source_span, "\\underline{": example.target_span}
    start = max(0, min(span[0] for span in spans.values()) - _BEFORE)
    end = min(len(example.text), max(span[1] for span in spans.values()) + _AFTER)
    # A context begins and ends with a whole word, if it has one outside the marks.
    if start > 0 and (gap := example.text.find(" ", start - 1, start + _BEFORE)) >= 0:
        start = gap + 1
    if end < len(example.text) and (gap := example.text.rfind(" ", end - _AFTER, end + 1)) >= 0:
        end = gap
    runs = groupby(
        range(start, end), lambda at: "".join(mark for mark, span in spans.items() if span[0] <= at < span[1])
    )
    pieces = [("".join(example.text[at] for at in places), opening) for opening, places in runs]
    dots = [("\N{HORIZONTAL ELLIPSIS}", "")]
    return dots * (start > 0) + pieces + dots * (end < len(example.text))
