"""Fields that several commands share."""

from collections.abc import Sequence
from typing import Annotated, Literal

from tempsae.settings.base import About, Location

CONTEXT = 128
SEED = 123
TOP = 100

Locations = Location | Sequence[Location]

Run = Annotated[Location, About("A run's folder, or - to read its path from standard input.", incidental=True)]
Out = Annotated[
    Location | None, About("Where to write. By default the name derives from the settings.", incidental=True)
]
Overwrite = Annotated[bool, About("Replace what tempsae wrote there before.", incidental=True)]
Device = Annotated[str | None, About("cpu, cuda or cuda:N. By default CUDA where there is one.", incidental=True)]
Seed = Annotated[int, About("Seeds every random choice.", least=0, most=2**32 - 1)]
TrustRemoteCode = Annotated[bool, About("Let the model run Python code from its own repository.", incidental=True)]
Labels = Annotated[
    Location | None,
    About("A JSON, YAML or CSV file of feature ids and labels, to override the automatic ones."),
]

Layer = Annotated[int | None, About("The block to read, counted from 0. By default two thirds of the depth.")]
Data = Annotated[
    Locations,
    About(
        "Text, JSON Lines, CSV or Parquet (plain, .gz or .zst), a folder, a glob, - for standard input, "
        "hf:NAME[:CONFIG[:SPLIT]] or pile. May be repeated."
    ),
]
TextField = Annotated[str | None, About("The field or column that holds the text. By default text.")]
Context = Annotated[int, About("Tokens in a sequence. Longer documents are split.", least=2)]
Dtype = Annotated[Literal["float32", "bfloat16", "float16"], About("The precision that the language model runs in.")]
