"""Groups that a run is given after training."""

import json

import pytest

import tempsae
from tempsae.base.errors import InputError
from tempsae.runs.folder import Run
from tests import tiny

KINDS = ["law", "news", "news"]


def saved(path, numbers):
    texts = tiny.documents(200)
    records = ({"text": texts[n], "kind": KINDS[n % 3], "half": n % 2} for n in numbers)
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def groups_of(run):
    groups = Run(run).groups
    return [groups.names[place] for place in groups.of_document]


def test_groups_given_later_select_and_count_a_domains_edges(text_run, tmp_path):
    data = saved(tmp_path / "with-kinds.jsonl", range(200))
    tempsae.aggregate(text_run, rank="standardised", top=2)
    assert not tempsae.evaluate(text_run, splice_tokens=0).edges[0].groups
    with pytest.raises(InputError, match="Add --group-field"):
        tempsae.aggregate(text_run, group="law")
    with pytest.raises(InputError, match="gives no group 'law'"):
        tempsae.aggregate(text_run, group="law", group_field="half", data=data)
    with pytest.raises(InputError, match="lacks that text's document 8"):
        tempsae.aggregate(text_run, group_field="kind", data=saved(tmp_path / "other.jsonl", {*range(200)} - {7}))
    assert Run(text_run).groups is None

    ranking = {"rank": "standardised", "top": 2, "group": "law"}
    first = tempsae.aggregate(text_run, **ranking, name="law", group_field="kind", data=data).edges
    assert groups_of(text_run) == [KINDS[n % 3] for n in range(200)]
    assert first and first == tempsae.aggregate(text_run, **ranking, name="again").edges
    assert data.name not in (text_run / "selections/law/selection.json").read_text()
    edge = tempsae.evaluate(text_run, splice_tokens=0).edges[0]
    assert edge.groups.keys() == {"law", "news"} and sum(one.support for one in edge.groups.values()) == edge.support

    tempsae.aggregate(text_run, **ranking, name="law", group_field="kind", data=data)
    with pytest.raises(InputError, match="already has other groups"):
        tempsae.aggregate(text_run, group_field="half", data=data)


def test_documents_are_found_again_where_two_sources_shared_the_tokens(tiny_model, tmp_path):
    data = [saved(tmp_path / "a.jsonl", range(100)), saved(tmp_path / "b.jsonl", range(101, 200))]
    store = tempsae.extract(model=tiny_model, layer=1, data=data, tokens=3000, context=32, out=tmp_path / "store").path
    run = tempsae.train(store, out=tmp_path / "run", **tiny.TRAINING | {"tokens": "2k", "latents": 32}).path
    tempsae.aggregate(run, rank="raw", min_count=0, top=1, group_field="kind", data=data)
    found = groups_of(run)
    from_first = next(n for n, kind in enumerate(found) if kind != KINDS[n % 3])
    assert 0 < from_first < 100 and len(found) < 199
    assert any(
        found == [KINDS[n % 3] for n in [*range(taken), *range(101, 101 + len(found) - taken)]]
        for taken in (from_first - 1, from_first)
    )
