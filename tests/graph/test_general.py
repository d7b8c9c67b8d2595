"""The general ranking, on planted truth, and its parts against plain twins."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import tempsae
from tempsae.evidence.selection import choose
from tempsae.graph import general
from tempsae.graph.keys import Link
from tempsae.graph.occurrences import Tallies
from tempsae.graph.options import SelectionOptions
from tempsae.graph.profiles import Profiles
from tempsae.kernels.lag_profiles import lag_profiles, lag_profiles_plain
from tempsae.model.relations import Entries
from tempsae.runs.folder import Run
from tempsae.runs.graph import Graph
from tests import tiny
from tests.fit.test_refit import codes_of
from tests.graph import worlds


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Features 0 to 29 lead to 30 to 59 at lags of 3 to 10, among pairs at a fixed lag and topics."""
    generator = np.random.default_rng(0)
    parts = [worlds.pairs(generator, 1500, 30, 3, 10), worlds.pairs(generator, 1500, 10, 4, 4)]
    z = np.concatenate([*parts, worlds.topics(generator, 1500, 10)], axis=2)
    return worlds.trained(z, 128, generator, tmp_path_factory.mktemp("spread"), latents=160, topk=6)


def test_relations_spread_over_lags_are_found_supported_and_given_their_range(planted):
    run, truth = planted
    edges = tiny.judged(run, tempsae.aggregate(run, rank="general").edges)
    found = {
        truth[edge.source]
        for edge in edges
        if truth[edge.target] == truth[edge.source] + 30
        and edge.supported
        and len({*range(edge.lag_low, edge.lag_high + 1)} ^ {*range(3, 11)}) <= 2
    }
    assert len(found & set(range(30))) >= 27
    assert all(edge.lag_high > edge.lag_low for edge in edges[:27])
    assert all(edge.lag_low <= edge.lag <= edge.lag_high and edge.phrase_share is None for edge in edges)


def test_the_ranking_never_reads_held_out_codes(planted, monkeypatch):
    run, options = Run(planted[0]), SelectionOptions(rank="general", top=5)
    expected = choose(Graph(run), options).keys
    run.held_out_codes = None
    assert len(expected) >= 5 and choose(Graph(run), options).keys == expected


def test_edges_are_selected_by_hand_and_kept_side_by_side(planted, tmp_path):
    run, truth = shutil.copytree(planted[0], tmp_path / "run"), planted[1]
    size = Run(run).relations.sd
    source, target, stranger = (int((size * (truth == feature)).argmax()) for feature in (0, 30, 31))
    default = tempsae.aggregate(run, top=3).edges
    out = tempsae.aggregate(run, source=source, rank="general", name="out").edges
    assert {edge.source for edge in out} == {source} and out[0].target == target
    pairs = [f"{source}:{target}", f"{source}:{stranger}:2-5"]
    real, invented = tempsae.aggregate(run, edge=pairs, rank="general", name="mine").edges[:2]
    assert real == out[0] and (invented.weight, invented.lags) == (0, "2-5")
    assert [edge.supported for edge in tempsae.evaluate(run, name="mine").edges[:2]] == [True, False]
    assert {edge.target for edge in tempsae.aggregate(run, target=target, name="in").edges} == {target}
    details = tempsae.info(run).details
    assert (details["results"]["eval"], details["selections"]["mine"]["eval"]) == ("missing", "current")
    assert tempsae.show(run).edges == default
    for options, message in [
        ({"source": 160}, "no feature 160.*0 to 159"),
        ({"edge": "1:2:13"}, "lags up to 12"),
        ({"edge": "1->2"}, "SOURCE:TARGET"),
        ({"name": "../x"}, "--name must be"),
        ({"group": "legal"}, "no groups.*--group-field"),
    ]:
        with pytest.raises(tempsae.InputError, match=message):
            tempsae.aggregate(run, **options)
    with pytest.raises(tempsae.InputError, match=r"no selection 'min'. Did you mean 'mine'"):
        tempsae.evaluate(run, name="min")


def test_lag_profiles_match_their_twin():
    generator = np.random.default_rng(0)
    z = worlds.fire(generator, (400, 9), np.linspace(0.02, 0.5, 9))
    z[:5] = z[-5:] = 0
    arguments = (sparse.csc_array(z), *generator.integers(9, size=(2, 60)), 5)
    np.testing.assert_allclose(lag_profiles(*arguments), lag_profiles_plain(*arguments), rtol=1e-5)


def test_a_topic_looks_like_chance_and_a_negative_pair_gets_its_range():
    generator = np.random.default_rng(0)
    z = worlds.topics(generator, 2000, 4)
    z[:, :, 5] = worlds.fire(generator, z.shape[:2], 0.04)
    for lag in (2, 3, 4):
        z[:, lag:, 2] *= z[:, :-lag, 5] == 0
    profiles = Profiles.summed([codes_of(z.reshape(-1, 20), [64] * 2000)], np.array([0, 5]), np.array([1, 2]), 8)
    np.testing.assert_allclose(profiles.after[0] / profiles.chance[0], 1, atol=0.08)
    assert [bound[1] for bound in profiles.ranges(np.array([1, -1]), 1)] == [2, 4]


def test_small_features_and_faint_weights_come_last_at_any_scale(planted):
    whole = Run(planted[0]).relations
    sd = np.where(np.arange(whole.n) == 5, 0.1, 1.0)
    source, target = np.array([0, 0, 2, 4]), np.array([1, 1, 3, 5])
    lag, weight = np.array([2, 3, 2, 2]), np.array([0.01, 0.01, 0.005, 0.5])
    links = [Link("delayed", one, one + 1, 2, 1.0, 1.0, lag_low=2, lag_high=4) for one in (0, 2, 4)]
    for scale in (np.ones(whole.n), np.random.default_rng(0).uniform(0.1, 10, whole.n)):
        edges = Entries(source, target, lag, weight * scale[target] / scale[source])
        found = general.firmness(replace(whole, edges=edges, sd=sd * scale), links, 1 / scale)
        np.testing.assert_allclose(found, [1, 0.25, 0.1], rtol=1e-5)


def test_a_general_edge_gains_nothing_from_more_documents_to_test_it_in():
    documents = np.array([2, 12, 3000])
    support, unused = np.full((1, 3), 5000.0), np.ones((1, 3))
    found = Tallies(support, unused, unused, support / 10, unused, unused, unused, documents, *np.zeros((3, 3)))
    links = [Link("delayed", 0, 1, 2, 1.0, 1.0)] * 3
    narrow, rare, common = general.generality(links, found, 5000)
    assert rare == common > 5 * narrow


def test_no_word_fills_the_list_and_a_pair_of_words_comes_once():
    links = [Link("delayed", *pair, 1, 1.0, 1.0) for pair in [(0, 1), (2, 3), (0, 4), (5, 6)]]
    words, score = ["if", "you", "if", "you", "we", "(", ")"], np.array([1, 0.99, 0.98, 0.9])
    assert general.varied_order(links, score, words, 9, distinct=True) == [0, 3, 2]
