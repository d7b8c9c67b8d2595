"""Make the measured tables of docs/results.md. After a kill, the same command resumes."""

import argparse
import sys
from pathlib import Path

import tempsae
from tempsae.artifacts import files

PARTS = ("circuit", "block", "outside")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.results", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/results"), help="for every run, and results.md")
    parser.add_argument("--data", help="text, as for extract; by default the built-in")
    parser.add_argument("--model", default="pythia-70m-deduped")
    parser.add_argument(
        "--reference", action="store_true", help="the reference runs, in place of the recipes' small ones"
    )
    parser.add_argument("--only", choices=PARTS, action="append", help="make just these tables")
    parser.add_argument("--set", action="append", default=[], help="change the recipes, as `tempsae run` does")
    options = parser.parse_args(arguments)

    from benchmarks.results import subjects, tables

    kind = subjects.ReferenceRuns if options.reference else subjects.RecipeRuns
    runs, page = kind(options.out, options.model, options.data, options.set), []
    for part in options.only or PARTS:
        page.append(table := tables.markdown(getattr(tables, part)(runs)))
        files.write_bytes(options.out / "results.md", "\n".join(page).encode())
        print(table, flush=True)
    return 0


if __name__ == "__main__":
    tempsae.tune(quiet=True)
    with tempsae.listen(lambda event: None if event.kind == "step" else print(event.text, file=sys.stderr)):
        sys.exit(main())
