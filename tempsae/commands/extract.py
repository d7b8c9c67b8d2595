"""`extract`: store a language model's activations on some text, or an array of them."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.settings import common
from tempsae.settings.base import About, Location, decisive
from tempsae.settings.model import SiteOptions
from tempsae.settings.registry import command
from tempsae.settings.text import GroupedTextOptions

if TYPE_CHECKING:
    from tempsae.base.ranks import Ranks
    from tempsae.store.from_text import Extraction


@dataclass
class ExtractSettings(SiteOptions, GroupedTextOptions):
    _: KW_ONLY
    layer: Annotated[
        int | Sequence[int] | None,
        About(
            "The block to read, counted from 0. By default two thirds of the depth. Repeat it to read several in one "
            "pass, each into its own store.",
            bare=True,
        ),
    ] = None  # type: ignore[assignment]
    hook: Annotated[
        Literal["output", "input", "mlp", "attention", "z", "middle", "mlp-input"],
        About(
            "What to read at the block: its output or input, what its MLP or attention adds, its heads' outputs (z), "
            "the stream after attention (middle), or what its MLP reads."
        ),
    ] = "output"
    tokens: Annotated[
        int | None,
        About("Stop after this many tokens. By default all, or 100k of the built-in text.", least=1),
    ] = None
    sae: Annotated[
        Location | None,
        About("Take the model, hook, BOS rule and preprocessing from this SAE: a folder or RELEASE:ID."),
    ] = None
    from_array: Annotated[
        Location | None,
        About("Store a [sequences, positions, width] array from .npy or .safetensors instead."),
    ] = None
    shard: Annotated[
        str | None, About("I/N: write only the I-th of N shares of the documents, from 0.", incidental=True)
    ] = None
    batch_size: Annotated[
        int | None,
        About(
            "Tokens in one forward pass. By default 1024 on a CPU and 8192 on a GPU.",
            least=1,
            incidental=True,
        ),
    ] = None
    out: common.Out = None
    overwrite: common.Overwrite = False

    def check(self) -> None:
        if self.from_array:
            self.refuse_changed(
                (*decisive(SiteOptions, GroupedTextOptions), "hook", "tokens", "sae", "shard", "batch_size"),
                "with --from-array",
            )
        elif not (self.model or self.sae):
            raise InputError("Nothing to extract from. Give --model NAME, --sae SAE or --from-array FILE.")
        if len(self.layers) > 1:
            self.refuse_changed(("sae",), "with several --layer, since an SAE reads one block")
        self.share()

    @property
    def layers(self) -> list[int | None]:
        return [*sorted(set(self.layer))] or [None] if isinstance(self.layer, Sequence) else [self.layer]

    def share(self) -> tuple[int, int] | None:
        """`shard` as (index, count)."""
        if self.shard is None:
            return None
        match = re.fullmatch(r"(\d{1,5})/(\d{1,5})", self.shard)
        if not match or int(match[1]) >= int(match[2]):
            raise InputError(f"--shard must be I/N with I from 0 to N-1, such as 0/4, not {self.shard!r}.")
        return int(match[1]), int(match[2])


@dataclass
class ExtractResult:
    path: Path  # with several --layer, the last of `stores`, which the figures are about
    documents: int
    tokens: int
    tokens_per_second: float | None  # None when the work was already done
    finished: bool  # False while other shards are missing
    masked: dict[str, int] | None = None  # tokens that training leaves out, by reason
    peak_memory: int | None = field(default=None, compare=False)  # bytes, of this process on the host
    stores: list[Path] = field(default_factory=list)  # one for each block, in their order

    def __post_init__(self) -> None:
        self.stores = self.stores or [self.path]

    def summary(self) -> str:
        rate = f" at {self.tokens_per_second:,.0f} tokens/s" if self.tokens_per_second else ""
        state = "" if self.finished else "; other shares are still missing"
        masked = "; masked: {position_0:,} at position 0, {special:,} special, {outliers:,} outliers"
        return (
            f"{self.tokens:,} tokens of {self.documents:,} documents{rate}"
            f"{masked.format(**self.masked) if self.masked else ''}{state}"
        )


@command(
    "extract",
    ExtractSettings,
    "--model pythia-160m-deduped",
    "--model gpt2 --layer 6 --data pile --tokens 5M --out stores/gpt2",
    "--model gpt2 --layer 2 --layer 4 --layer 6 --out stores/gpt2",
    "--from-array activations.npy",
)
def extract(settings: ExtractSettings) -> ExtractResult:
    """Store a language model's activations on some text."""
    from tempsae.artifacts import capacity
    from tempsae.base import devices
    from tempsae.base.ranks import Ranks
    from tempsae.store import masked
    from tempsae.store.manifest import read_manifest, read_parts

    ranks = Ranks.join(devices.choose(settings.device))
    stores, rate = _from_array(settings, ranks) if settings.from_array else _from_text(settings, ranks)
    folder = stores[-1]
    ranks.wait()
    parts, missing = read_parts(folder, manifest := read_manifest(folder))
    if missing:
        progress.note(f"This share is done. The store is unfinished until {len(missing)} more are.")
    elif rate is None:
        progress.note(f"{folder} is already finished.")
    if len(stores) > 1:
        progress.note("`train` takes one store. To train each, pipe these into `xargs -n 1 tempsae train`.")
    return ExtractResult(
        path=folder,
        documents=sum(part.documents for part in parts),
        tokens=sum(part.tokens for part in parts),
        tokens_per_second=rate and rate * ranks.size,
        finished=not missing,
        masked=masked.total(folder, manifest, parts),
        peak_memory=capacity.peak_memory(),
        stores=stores,
    )


def _from_array(settings: ExtractSettings, ranks: "Ranks") -> tuple[list[Path], float | None]:
    from tempsae.artifacts import folders
    from tempsae.store.from_array import ArrayFile

    path = Path(str(settings.from_array))
    array = ArrayFile(path)
    folder = Path(settings.out or folders.default_name("stores", path.stem, array.settings))
    return [folder], array.write(folder, settings.overwrite) if ranks.leads else None


def _from_text(settings: ExtractSettings, ranks: "Ranks") -> tuple[list[Path], float | None]:
    from tempsae.saes import pretrained
    from tempsae.store.dtype import settle_dtype
    from tempsae.store.from_text import Extraction, choose_text, write_together

    text, limit = choose_text(settings, settings.tokens, ranks)
    if text.from_stdin and len(settings.layers) > 1:
        raise InputError("Several --layer cannot share standard input. Save the text to a file.")
    sae = pretrained.describe(str(settings.sae)) if settings.sae else None
    by_layer = (replace(settings, layer=layer) for layer in settings.layers)
    *earlier, model = (pretrained.language_model(options, sae, settings.hook) for options in by_layer)
    if sae:
        sae.check(model.site, model.site.width, settings.trust_remote_code, stored=False, allowed=settings.allowed)
    del sae  # and with it, its weights
    readers = [*(model.at(one.site) for one in earlier), model]
    extractions = [Extraction(reader, text, limit, settings.batch_size) for reader in readers]

    def stores() -> list[Path]:
        return [_folder(settings, extraction) for extraction in extractions]

    if not settings.overwrite:
        begun = stores()[:1] if settings.out else sorted(Path("stores").glob("*"))
        extractions[0].follow(begun, any_dtype=settings.dtype == "auto")
    settle_dtype(extractions, stores, settings, settings.overwrite)
    index, count = settings.share() or (0, 1)
    share = (index * ranks.size + ranks.rank, count * ranks.size)
    return stores(), write_together(list(zip(extractions, stores(), strict=True)), share, settings.overwrite)


def _folder(settings: ExtractSettings, extraction: "Extraction") -> Path:
    from tempsae.artifacts import folders

    site = extraction.model.site
    if settings.out:
        return Path(settings.out, f"layer-{site.layer}" if len(settings.layers) > 1 else "")
    return folders.default_name("stores", f"{Path(site.model).name}-L{site.layer}", extraction.settings)
