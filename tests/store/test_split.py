"""Nothing is held out that was trained on."""

import json

import pytest

import tempsae
from tempsae.store.split import split
from tests import tiny

LONG = " ".join(tiny.documents(20))


def text(folder, documents):
    (folder / "text.jsonl").write_text("\n".join(json.dumps({"text": one}) for one in documents))
    return {"data": folder / "text.jsonl", "layer": 0, "context": 32}


@pytest.mark.parametrize(("copies", "cause"), [(1, "one document"), (3, "copies")])
def test_one_document_is_refused_however_often_it_is_given(tiny_model, tmp_path, copies, cause):
    options = text(tmp_path, [LONG] * copies)
    store = tempsae.extract(model=tiny_model, **options, out=tmp_path / "store").path
    with pytest.raises(tempsae.InputError, match=cause):
        tempsae.train(store, out=tmp_path / "run", **tiny.TRAINING)
    assert not (tmp_path / "run").exists()
    with pytest.raises(tempsae.InputError, match=cause):
        tempsae.train(model=tiny_model, **options, out=tmp_path / "run", **tiny.TRAINING)


def test_a_copy_of_a_training_document_is_not_held_out(tiny_model, tmp_path):
    documents = tiny.documents(60) + tiny.documents(40)
    store = tempsae.open_store(tempsae.extract(model=tiny_model, **text(tmp_path, documents), out=tmp_path / "s").path)
    parts = split(store)
    training, held_out = ({documents[one] for one in store.index.document[ids]} for ids in vars(parts).values())
    assert 0 < len(held_out) < 10 and not training & held_out
