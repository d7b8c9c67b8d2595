"""`explain`: say what features mean, by their contexts or through an OpenAI-compatible server, and score that."""

from dataclasses import KW_ONLY, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.graph.features import FeatureCard
from tempsae.graph.options import SelectionName
from tempsae.reporting.results import AggregateResult
from tempsae.settings import common
from tempsae.settings.base import About, Features
from tempsae.settings.registry import command

if TYPE_CHECKING:
    from tempsae.features.explainer import Explainer

_UNUSED = {  # why a reply was not used: what to say of it, and the remedy
    "refused": ("requests were refused, and their passages are skipped", "The same command tries them again."),
    "cut": ("replies were cut short, and are not used", "Raise --reply-tokens, or the server's own limit."),
    "unreadable": ("replies could not be read, and are not used", "Use a server that follows a JSON schema."),
}


@dataclass
class ExplainSettings(SelectionName):
    run: common.Run
    _: KW_ONLY
    endpoint: common.Endpoint = None
    explainer: Annotated[str | None, About("The name of the server's model.", verbatim=True)] = None
    feature: Annotated[
        Features, About("Explain this feature, and not the selected edges'. May be repeated.", least=0)
    ] = ()
    all: Annotated[bool, About("Explain every live feature.")] = False
    passages: Annotated[
        int, About("Held-out passages that score each of the server's explanations, at a request each.", 10, 400)
    ] = 40
    requests: Annotated[int, About("The most requests at once.", least=1, most=256, incidental=True)] = 8
    reply_tokens: Annotated[int | None, About("The most tokens in a reply. By default the server's.", least=1)] = None
    device: common.Device = None
    trust_remote_code: common.TrustRemoteCode = False

    def check(self) -> None:
        if self.all and self.feature:
            raise InputError("--all and --feature both say which features to explain. Give one of them.")
        if self.passages % 2:
            raise InputError(f"--passages must be even, since half of them have a firing, not {self.passages}.")
        if self.endpoint is None:
            if self.explainer is not None:
                raise InputError("--explainer needs its server. Give the URL as `--endpoint`.")
            self.refuse_changed(("passages", "requests", "reply_tokens"), "without a server")
        elif not _is_plain_url(self.endpoint):  # it is not repeated, since it may hold a key
            raise InputError(
                "The endpoint must be a URL such as http://127.0.0.1:8000/v1, with no password or query. "
                "A key goes in OPENAI_API_KEY."
            )
        elif not self.explainer:
            raise InputError("A server needs the name of its model. Give --explainer.")


def _is_plain_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        named = bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return named and url.scheme in ("http", "https") and not (url.query or url.fragment or "@" in url.netloc)


@dataclass
class ExplainResult(AggregateResult):
    features: list[FeatureCard]
    too_rare: int  # features with too few held-out firings to score an explanation
    unanswered: int  # features for which a reply was refused, unreadable or cut short
    requests: int  # with passages, that this command sent and got a reply to
    unused_replies: dict[str, int]  # how many were refused, cut and unreadable

    def summary(self) -> str:
        explained = [card for card in self.features if card.explanation]
        won = sum(card.is_explained for card in explained)
        return f"{len(explained):,} of {len(self.features):,} features have an explanation, and {won:,} became labels"


@command(
    "explain",
    ExplainSettings,
    "runs/gpt2",
    "runs/gpt2 --endpoint http://127.0.0.1:8000/v1 --explainer Qwen/Qwen3-8B --feature 12",
)
def explain(settings: ExplainSettings) -> ExplainResult:
    """Describe features by their contexts, or through a model's server, and score each description."""
    from tempsae.artifacts import folders
    from tempsae.base import devices
    from tempsae.evidence import selection
    from tempsae.features.cards import ensure_cards
    from tempsae.features.explaining import SHOWN, explain_nodes
    from tempsae.lm.vocabulary import Vocabulary
    from tempsae.runs.graph import Graph

    graph = Graph.to_write(settings.run)
    run, site = graph.run, graph.run.require_site("explain")
    if run.dense:
        raise InputError(f"{run.path} has dense features, which are never silent. `explain` needs a run with --topk.")
    nodes = list(dict.fromkeys(map(graph.nodes.number, settings.feature)))
    graph.require_selection(settings.name)

    with folders.locked(run.path, "explain"):  # a second command would pay for the same replies
        explainer = _reached(settings, run.path)
        vocabulary = Vocabulary(run.path, site, settings.trust_remote_code)
        ensure_cards(graph, site, vocabulary, devices.choose(settings.device), settings.trust_remote_code)
        links = [] if nodes or settings.all else selection.selected(graph, settings.name)
        nodes += list(graph.cards) if settings.all else dict.fromkeys(end for link in links for end in link.key[:2])
        if explainer:
            progress.note(
                f"Passages of the run's text will go to {settings.endpoint}: up to {SHOWN + settings.passages} for "
                f"each of {len(nodes):,} features, in {len(nodes) * (1 + settings.passages):,} requests."
            )
        rare, unanswered = explain_nodes(graph, nodes, vocabulary, explainer, settings.passages)

    if rare:
        progress.note(f"{len(rare):,} features fire too seldom in held-out text to score an explanation.")
    unused = _report_unused(explainer)
    if unanswered:
        progress.warn(
            f"{len(unanswered):,} features got no explanation from {settings.explainer}. The same command asks for "
            "just the missing replies again."
        )
    graph = Graph(run)  # with the new labels
    return ExplainResult(
        run.path,
        graph.edges(links),
        run.direction,
        features=list(map(graph.card, nodes)),
        too_rare=len(rare),
        unanswered=len(unanswered),
        requests=explainer.sent if explainer else 0,
        unused_replies=unused,
    )


def _reached(settings: ExplainSettings, run: Path) -> "Explainer | None":
    if not (settings.endpoint and settings.explainer):
        return None
    if not find_spec("openai"):
        raise InputError("--endpoint needs the OpenAI client. Run `pip install 'tempsae[explain]'`.")
    from tempsae.features.explainer import Explainer

    explainer = Explainer(
        settings.endpoint, settings.explainer, run, requests=settings.requests, reply_tokens=settings.reply_tokens
    )
    explainer.require_reachable()
    return explainer


def _report_unused(explainer: "Explainer | None") -> dict[str, int]:
    counts = {}
    for why, (what, remedy) in _UNUSED.items():
        own = [one for one in explainer.unused if one.why == why] if explainer else []
        counts[why] = len(own)
        if own:
            progress.warn(f"{len(own):,} {what}. The first: {own[0].words}. {remedy}")
    return counts
