"""A fit that only just grows without bound is brought back, and no other is touched."""

import numpy as np
import pytest

import tempsae
from tempsae.fit import training
from tempsae.fit.refit.stability import stabilised
from tempsae.model.response import Response
from tests import tiny
from tests.graph import worlds
from tests.model.test_response import relations_of

N, TAU, PENALTY = 12, 4, 0.02
MEANS = np.linspace(0.1, 1, N) * np.ones((TAU + 1, 1))


def topic(gain, seed=0):
    """Features 0 to 7 sustain each other with this long-run gain. Apart from them, 8 leads to 9 and holds 10 down."""
    generator = np.random.default_rng(seed)
    dense, order, sd = np.zeros((TAU + 1, N, N)), generator.permutation(N), generator.uniform(0.5, 2, N)
    dense[:, :8, :8] = generator.uniform(0, 0.1, (TAU + 1, 8, 8))
    dense[0] *= order[:, None] > order
    dense[1:] *= gain / np.linalg.eigvals(np.linalg.solve(np.eye(N) - dense[0], dense[1:].sum(0))).real.max()
    dense[2, 9, 8], dense[3, 10, 8] = 0.7, -0.3
    return relations_of(dense * sd[:, None] / sd, order, sd)


def strengths(relations):
    dense = np.stack([relations.matrix(lag).numpy() for lag in range(TAU + 1)])
    return dense * relations.sd / relations.sd[:, None]


@pytest.mark.parametrize("seed", range(3))
def test_only_the_weights_that_feed_the_growth_move_and_by_no_more_than_the_penalty(seed):
    fitted = topic(1.15, seed)
    found = stabilised(fitted, PENALTY, MEANS)
    assert not Response(fitted).is_bounded and Response(found).is_bounded

    before, after = strengths(fitted), strengths(found)
    assert 0.97 < np.linalg.eigvals(np.linalg.solve(np.eye(N) - after[0], after[1:].sum(0))).real.max() < 1
    assert np.abs(after - before).max() <= PENALTY and (after * before >= 0).all()
    np.testing.assert_allclose(after[0], before[0], rtol=1e-6)
    np.testing.assert_allclose(after[:, 8:], before[:, 8:], rtol=1e-5)

    def mean_prediction(relations):
        return sum(relations.matrix(lag).numpy() @ MEANS[lag] for lag in range(TAU + 1)) + relations.offset.sum(0)

    np.testing.assert_allclose(mean_prediction(found), mean_prediction(fitted), atol=1e-5)


@pytest.mark.parametrize("gain", [0.5, 0.999, 4])
def test_a_system_that_fades_or_truly_grows_is_left_as_fitted(gain):
    fitted = topic(gain)
    assert stabilised(fitted, PENALTY, MEANS) is fitted


def test_a_run_whose_lasso_overshoots_has_total_effects(tmp_path, monkeypatch):
    refit = training.refit

    def overshooting(moments, *arguments, **options):
        found = refit(moments, *arguments, **options)
        found = found.reweighted(1.3 * found.edges.weight, moments.lag_means.numpy())
        assert not Response(found).is_bounded
        return found

    monkeypatch.setattr(training, "refit", overshooting)
    z, rows, zeros = worlds.topics(np.random.default_rng(0), 400, 2, 0.6), np.eye(10, dtype="f"), np.zeros(10, "f")
    (sae := tmp_path / "sae").mkdir()
    np.savez(sae / "params.npz", threshold=zeros + 0.01, W_enc=rows, W_dec=rows, b_enc=zeros, b_dec=zeros)
    run = tempsae.train(tiny.store_of(z, tmp_path), sae=sae, tau=6, out=tmp_path / "run").path
    assert tempsae.aggregate(run, edge="0:1:1").edges[0].total_effect > 0
