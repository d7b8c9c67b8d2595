"""Total effects, against dense algebra and in a world where one feature relays another."""

from dataclasses import replace

import numpy as np
import pytest
from tempsae_cli.main import invoke

import tempsae
from tempsae.model.relations import Entries, Relations
from tempsae.model.response import Response
from tests import tiny
from tests.evidence.test_compare import rewritten
from tests.graph import worlds

SOURCE, TARGET, BYSTANDER, RELAY = range(4)
TO_RELAY, TO_TARGET = 0.8, 0.6  # at lags 1 and 2


def relations_of(dense, order, sd):
    taus, n, _ = dense.shape
    return Relations(Entries.of_dense(dense), np.zeros((taus, n)), order, np.arange(n), np.ones(n), np.zeros(n), sd)


def random_system(seed, n=12, tau=3):
    generator = np.random.default_rng(seed)
    dense = generator.normal(0, 0.2, (tau + 1, n, n)) * (generator.random((tau + 1, n, n)) < 0.3)
    order = generator.permutation(n)
    dense[0] *= order[:, None] > order
    return dense, order, generator.uniform(0.5, 2, n)


def test_the_response_is_that_of_dense_algebra():
    dense, order, sd = random_system(0)
    settle = np.linalg.inv(np.eye(12) - dense[0])
    h = [settle]
    for lag in range(1, 4):
        h.append(settle @ sum(dense[back] @ h[lag - back] for back in range(1, lag + 1)))
    response, h = Response(relations_of(dense, order, sd)), np.array(h)
    keys = [(source, target, low, 3) for source in range(12) for target in range(12) for low in (1, 3)]
    totals = [h[low:, target, source].sum() * sd[source] / sd[target] for source, target, low, _ in keys]
    assert response.totals(keys) == pytest.approx(totals) and np.count_nonzero(totals) > 200
    assert [response.parts(*key).sum() for key in keys[::7]] == pytest.approx(totals[::7])
    assert response.by_lag(3, 5) == pytest.approx(h[:, 5, 3])


@pytest.mark.parametrize("radius", [0.5, 0.999, 1.001, 1.5])
@pytest.mark.parametrize("seed", range(2))
def test_a_response_is_bounded_only_under_a_spectral_radius_of_one(seed, radius):
    dense, order, sd = random_system(seed)
    companion = np.eye(36, k=-12)
    companion[:12] = np.linalg.inv(np.eye(12) - dense[0]) @ np.hstack(dense[1:])
    dense *= (radius / np.abs(np.linalg.eigvals(companion)).max()) ** np.arange(4)[:, None, None]
    assert Response(relations_of(dense, order, sd)).is_bounded == (radius < 1)


@pytest.fixture(scope="module")
def relayed(tmp_path_factory):
    """The planted total effect, and runs with the relay in their dictionary and without it."""
    folder = tmp_path_factory.mktemp("relayed")
    z = worlds.fire(np.random.default_rng(0), (600, worlds.POSITIONS, 4), 0.05)
    z[:, 1:, RELAY] += TO_RELAY * z[:, :-1, SOURCE]
    z[:, 2:, TARGET] += TO_TARGET * z[:, :-2, RELAY]
    store, runs = tiny.store_of(z, folder), []
    for features in (4, 3):
        rows, zeros = np.eye(features, 4, dtype=np.float32), np.zeros(features, np.float32)
        (sae := folder / f"sae-{features}").mkdir()
        weights = {"W_enc": rows.T, "W_dec": rows, "b_enc": zeros, "b_dec": np.zeros(4, np.float32)}
        np.savez(sae / "params.npz", threshold=zeros + 0.01, **weights)
        runs.append(tempsae.train(store, sae=sae, tau=4, out=folder / f"run-{features}").path)
    return TO_RELAY * TO_TARGET * z[..., SOURCE].std() / z[..., TARGET].std(), *runs


def test_the_total_effect_is_the_planted_one_with_the_relay_or_without(relayed, capsys):
    planted, with_relay, without = relayed
    key, pair = f"{SOURCE}:{TARGET}:3", f"{SOURCE}:{TARGET}"
    indirect, direct = (tempsae.show(run, edge=key) for run in (with_relay, without))
    for shown in (indirect, direct):
        assert shown.edges[0].total_effect == pytest.approx(planted, rel=0.1)  # the lasso shrinks each weight
        assert shown.responses[pair] == pytest.approx([0, 0, 0, TO_RELAY * TO_TARGET, 0], abs=0.05)
    assert abs(indirect.weights[pair][3]) < 0.03 and direct.weights[pair][3] > 0.4
    (relay,) = indirect.relays[key]
    assert (relay.feature, direct.relays[key]) == (str(RELAY), []) and relay.share > 0.9
    assert invoke(["show", str(with_relay), "--edge", key]) == 0
    assert f"comes through {RELAY}" in capsys.readouterr().err


def test_a_relayed_edge_recurs_by_its_total_effect_and_not_by_its_weight(relayed):
    _, with_relay, without = relayed
    tempsae.aggregate(without, edge=f"{SOURCE}:{TARGET}:3")
    result = tempsae.compare(without, with_relay)
    (totals,), (found,) = result.runs, result.edges[0].counterparts
    assert (totals.judged_by, totals.delayed, totals.delayed_by_weight) == ("total effect", 1, 0)
    assert found.total_effect_ratio == pytest.approx(1, abs=0.1) and not found.recurs_by_weight


def test_a_system_that_grows_gets_no_total_effect_and_says_so(relayed, tmp_path):
    def growing(old):
        loop = Entries(*np.array([[BYSTANDER], [BYSTANDER], [1]]), np.float32([1.1]))
        return replace(old, edges=Entries(*map(np.concatenate, zip(old.edges, loop, strict=True))))

    run = rewritten(relayed[1], tmp_path / "run", lambda same: same, growing)
    with pytest.warns(UserWarning, match="grows without bound"):
        assert tempsae.aggregate(run, edge=f"{SOURCE}:{RELAY}:1").edges[0].total_effect is None
    assert "grows without bound" in tempsae.info(run).details["doubts"][0]
    (totals,) = tempsae.compare(run, relayed[1]).runs
    assert (totals.judged_by, totals.delayed) == ("weight", 1)
