"""The refit against an explicit masked regression, and each of its kernels against a plain twin."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import optimize, sparse

from tempsae.base.devices import CPU
from tempsae.fit.refit import lag_table, moments, solver
from tempsae.fit.refit.moments import Moments
from tempsae.fit.refit.solver import COINCIDENCES, refit
from tempsae.graph.options import SelectionOptions
from tempsae.graph.ranking import top_edges
from tempsae.kernels import lag_grams, lag_sums, lasso, screening
from tempsae.kernels.lag_sums import add_lag_sums, add_lag_sums_plain, add_lag_sums_scattered
from tempsae.kernels.row_products import Columns, add_row_products, add_row_products_plain, every_row_product
from tempsae.kernels.scratch import Scratch
from tempsae.model.relations import Entries
from tempsae.sequences.codes import Codes

N, TAU = 24, 5


def codes_of(z, lengths, mask=None):
    position = np.concatenate([np.arange(length) for length in lengths]).astype(np.int32)
    mask = np.ones(len(z), bool) if mask is None else mask
    document = np.repeat(np.arange(len(lengths)), lengths).astype(np.int32)
    matrix = sparse.csr_array((z * mask[:, None]).astype(np.float32))
    return Codes(matrix, mask, position, np.zeros_like(position), document)


def short_sequences(seed=0, count=900):
    """Sequences of 1 to 11 tokens with a tenth masked, so that most lags meet a border."""
    generator = np.random.default_rng(seed)
    lengths = generator.integers(1, 12, count)
    z = (generator.random((lengths.sum(), N)) < np.linspace(0.04, 0.15, N)) * generator.uniform(
        1, 2, (lengths.sum(), N)
    )
    for source, target, lag in [(0, 1, 1), (2, 3, 5), (4, 5, 0), (1, 6, 2)]:
        z[:, target] += np.roll(z[:, source], lag) * (generator.random(len(z)) < 0.7)
    z[:, 23] *= np.roll(z[:, 22], 2) == 0
    return codes_of(z, lengths, generator.random(len(z)) > 0.1)


def design(codes):
    """[used tokens, lag, feature], built one row at a time, and which lags each row has."""
    z, rows = codes.z.toarray().astype(float), np.flatnonzero(codes.mask)
    x, has = np.zeros((len(rows), TAU + 1, N)), np.zeros((len(rows), TAU + 1, 1))
    for row, t in enumerate(rows):
        for lag in range(min(TAU, codes.position[t]) + 1):
            x[row, lag], has[row, lag] = z[t - lag], codes.mask[t - lag]
    return (x - x.sum(0) / has.sum(0)) * has, has[:, :, 0]


def weights_of(relations):
    dense = np.zeros((relations.n, relations.tau + 1, relations.n))
    dense[relations.edges.target, relations.edges.lag, relations.edges.source] = relations.edges.weight
    return dense


def some_columns(width=30):
    generator = torch.Generator().manual_seed(0)
    return Columns(*(torch.randint(top, (7, width), generator=generator) for top in (N, TAU + 1)))


def with_common_features(monkeypatch):
    """Have nine features taken as dense, repeated to fill a panel."""
    monkeypatch.setattr(lag_table, "_common_features", lambda usage: np.arange(32) % 9 + 4)


@pytest.fixture(params=["whole", "in blocks", "direct"])
def sums(request, monkeypatch):
    monkeypatch.setattr(lag_table, "BLOCK_BYTES", 3000)
    with_common_features(monkeypatch)
    monkeypatch.setattr(moments, "SLAB_BYTES", 3500)
    monkeypatch.setattr(moments, "GRAM_BYTES", 1)
    monkeypatch.setattr(moments, "COMMON_COLUMNS", 9 * (TAU + 1))
    monkeypatch.setattr(Moments, "prefers_direct", lambda *_: request.param == "direct")
    if request.param != "whole":
        monkeypatch.setattr(lag_table, "TABLE_BYTES", 0)
    codes = short_sequences()
    return codes, Moments(list(codes.pieces(2000)), N, TAU, CPU)


def test_gram_matrices_are_those_of_the_masked_regression(sums):
    codes, found = sums
    columns = some_columns()
    x = design(codes)[0][:, columns.lag, columns.source]
    np.testing.assert_allclose(next(found.grams([columns])), np.einsum("tpa,tpb->pab", x, x), atol=2e-3)


def test_direct_gradients_are_those_of_the_masked_regression(sums):
    codes, found = sums
    x, columns = design(codes)[0], some_columns(width=4)
    weight = np.random.default_rng(0).standard_normal((7, 4)).astype(np.float32)
    residuals = Entries(columns.source.numpy().ravel(), np.arange(28) // 4, columns.lag.numpy().ravel(), weight.ravel())
    expected = np.einsum("tpa,pa,tlj->plj", x[:, columns.lag, columns.source], weight, x, optimize=True)
    np.testing.assert_allclose(torch.cat([pull for _, pull in found.gradients(residuals)]), expected, atol=5e-3)


def test_refit_is_the_lasso_optimum_over_every_column(sums):
    codes, found = sums
    x, has = design(codes)
    relations, usage = refit(found, 0.02), found.usage
    weights, rarity = weights_of(relations), usage.effective_count**-0.5
    assert set(np.argsort(-weights[:, 1:], axis=None)[:3]) == {
        np.ravel_multi_index(cell, (N, TAU, N)) for cell in [(1, 0, 0), (3, 4, 2), (6, 1, 1)]
    }
    assert weights[23, 2, 22] < 0
    for target in range(N):
        level = 0.02 * np.sqrt(has.mean(0))[:, None] + COINCIDENCES * rarity[target] * rarity
        penalty = level * usage.sd[target] * usage.sd
        penalty[0, relations.order >= relations.order[target]] = 1e6
        a, y, p = x.reshape(len(x), -1), x[:, 0, target], penalty.ravel()
        gram, pull = a.T @ a / len(a), a.T @ y / len(a)

        def objective(parts, gram=gram, pull=pull, p=p):
            w = np.subtract(*parts.reshape(2, -1))
            slope = gram @ w - pull
            return w @ (slope - pull) / 2 + p @ parts.reshape(2, -1).sum(0), np.r_[p + slope, p - slope]

        bounds = [(0, 0 if one > 1e5 else None) for one in p] * 2
        best = optimize.minimize(objective, np.zeros(2 * len(p)), jac=True, bounds=bounds, tol=1e-13).x
        np.testing.assert_allclose(weights[target].ravel(), np.subtract(*best.reshape(2, -1)), atol=2e-4)
    expected = np.einsum("tlj,ilj->ti", x, weights) + usage.mean
    np.testing.assert_allclose(relations.predict(codes)[codes.mask], expected, atol=1e-4)


def test_columns_beyond_the_first_candidates_are_found(monkeypatch):
    found = Moments([short_sequences()], N, TAU, CPU)
    expected = weights_of(refit(found, 0.004))
    assert (expected != 0).sum((1, 2)).max() > 12
    monkeypatch.setattr("tempsae.fit.refit.solver.NEW_COLUMNS", 4)
    np.testing.assert_allclose(weights_of(refit(found, 0.004)), expected, atol=3e-3)


def test_rough_rounds_change_no_weight(monkeypatch):
    z = short_sequences().z.toarray()[:5000]
    z[:, 7] = 1 + np.arange(5000) % 100  # a feature of position, whose borders are unlike the rest
    found = Moments([codes_of(z, [100] * 50, np.arange(5000) % 100 > 0)], N, TAU, CPU)
    expected, grams, asked = weights_of(refit(found, 0.02)), found.grams, []
    position = Columns(torch.full((1, TAU + 1), 7), torch.arange(TAU + 1)[None])
    assert torch.linalg.eigvalsh(next(grams([position], rough=True))).min() > 0
    monkeypatch.setattr(solver, "ROUGH_WORK", 0)
    monkeypatch.setattr(found, "grams", lambda groups, rough: asked.append(rough) or grams(groups, rough))
    np.testing.assert_allclose(weights_of(refit(found, 0.02)), expected, atol=2e-3)
    assert asked[0] and not asked[-1] and expected.any()


@pytest.mark.parametrize("sources", ["all", "delayed"])
def test_a_guess_changes_no_weight(monkeypatch, sources):
    """Not even one that is all wrong, and has edges that run against the order of M."""
    found = Moments([codes_of(short_sequences().z.toarray()[:5000], [100] * 50)], N, TAU, CPU)
    expected = refit(found, 0.02, sources)
    wrong = np.random.default_rng(0).random((TAU + 1, N, N)) < 0.2
    monkeypatch.setattr(solver, "ROUGH_WORK", 0)
    for guess in (expected.edges, Entries.of_dense(wrong), Entries.of_dense(wrong * 0)):
        np.testing.assert_allclose(weights_of(refit(found, 0.02, sources, guess)), weights_of(expected), atol=2e-3)
    assert len(expected.edges.lag)


@pytest.mark.parametrize("limit", ["rounds", "sweeps"])
def test_a_target_whose_optimum_is_not_reached_gets_no_edges_and_is_counted(monkeypatch, limit):
    moments = Moments([short_sequences()], N, TAU, CPU)
    expected = weights_of(refit(moments, 0.02))
    if limit == "rounds":
        monkeypatch.setattr(solver, "ROUNDS", 1)
    else:
        monkeypatch.setattr(lasso, "SWEEPS", 1)
        monkeypatch.setattr(lasso, "_STEPS", 1)
        monkeypatch.setattr(lasso, "descend", lasso.descend_plain)
        monkeypatch.setattr(solver, "ROUNDS", 100)
    doubts = []
    found = refit(moments, 0.02, on_doubt=doubts.append)
    kept = np.unique(found.edges.target)
    np.testing.assert_allclose(weights_of(found)[kept], expected[kept], atol=0.01)
    lost = np.count_nonzero(expected.any(axis=(1, 2))) - len(kept)
    assert lost and f"did not converge for {lost} of {N} features" in doubts[0]


def test_rescaling_and_renumbering_change_no_ranked_edge():
    codes, generator = short_sequences(), np.random.default_rng(1)
    old_id, scale = generator.permutation(N), 10 ** generator.uniform(-2, 2, N)
    changed = replace(codes, z=sparse.csr_array((codes.z.toarray() * scale)[:, old_id].astype(np.float32)))
    one, other = (refit(Moments([each], N, TAU, CPU), 0.02) for each in (codes, changed))
    ranking = SelectionOptions(top=15)
    for before, after in zip(top_edges(one, ranking), top_edges(other, ranking), strict=True):
        assert len(before.lag) >= 2
        assert np.array_equal(before[:3], (old_id[after.source], old_id[after.target], after.lag))
        np.testing.assert_allclose(one.strength(before), other.strength(after), atol=1e-4)


def test_no_edge_joins_the_end_of_one_sequence_to_the_start_of_the_next():
    generator = np.random.default_rng(0)
    z = (generator.random((3000, 16, N)) < 0.03) * generator.uniform(1, 2, (3000, 16, N))
    z[:, -1, 0], z[:, 0, 1] = 2, 2
    relations = refit(Moments([codes_of(z.reshape(-1, N), [16] * 3000)], N, TAU, CPU), None)
    assert not weights_of(relations)[1, 1:, 0].any()


def test_a_nearly_constant_feature_makes_no_false_edges():
    generator = np.random.default_rng(0)
    z = (generator.random((32_000, N)) < 0.05) * 1.0
    z[:, :3] = np.array([15, 100, 300]) + generator.standard_normal((32_000, 3))
    with pytest.warns(UserWarning, match="2 features are always on"):
        assert not len(refit(Moments([codes_of(z, [64] * 500)], N, TAU, CPU), None).edges.weight)


def test_restricted_refits_use_only_their_sources():
    found = Moments([short_sequences()], N, TAU, CPU)
    own, delayed = refit(found, 0.004, "own").edges, refit(found, 0.004, "delayed").edges
    assert len(own.lag) and (own.source == own.target).all() and (own.lag > 0).all()
    assert (delayed.lag > 0).all() and (delayed.source != delayed.target).any()


@pytest.mark.parametrize("add", [add_lag_sums, add_lag_sums_scattered])
@pytest.mark.parametrize("direction", [1, -1])
def test_lag_sums_match_their_twin(add, direction, monkeypatch):
    monkeypatch.setattr("tempsae.kernels.lag_sums._PAIRS", 300)
    codes = short_sequences(count=60)
    fast, plain = torch.zeros(2, 7, TAU + 1, N)
    add(fast, codes.z[:, 3:10], codes, direction)
    add_lag_sums_plain(plain, codes.z[:, 3:10], codes, direction)
    assert plain[:, TAU].any()
    torch.testing.assert_close(fast, plain)


@pytest.mark.parametrize("n", [N, 120])
def test_narrow_lag_sums_match_their_twin(n):
    codes = codes_of(sparse.random_array((300, n), density=0.1, rng=0).toarray(), [3, 97, 200])
    fast, plain = torch.zeros(2, 3, n, 2 * TAU + 1, 32)
    for piece in codes.pieces(100):
        lag_sums.add_narrow_lag_sums(fast, piece, np.arange(96) * 7 % n)
    lag_sums.add_narrow_lag_sums_plain(plain, codes, np.arange(96) * 7 % n)
    assert plain[:, :, 0].any()
    torch.testing.assert_close(fast, plain)


def test_lag_sums_hold_where_the_dense_matrix_has_over_four_billion_cells():
    small, before = codes_of(sparse.random_array((50, 20_000), density=0.01, rng=0).toarray(), [20, 30]), 214_720
    blank = np.zeros(before, np.int32)
    codes = Codes.joined([Codes(sparse.csr_array((before, 20_000), dtype=np.float32), blank > 0, *[blank] * 3), small])
    fast, plain = torch.zeros(2, 40, TAU + 2, 20_000)
    add_lag_sums(fast, codes.z[:, :40], codes)
    add_lag_sums_plain(plain, small.z[:, :40], small)
    assert plain[:, -1].any()
    torch.testing.assert_close(fast, plain)


def test_row_products_match_their_twin():
    groups = [some_columns(), some_columns(width=4)]
    fast, plain = ([torch.ones(7, width, width) for width in (30, 4)] for _ in range(2))
    add_row_products(fast, groups, short_sequences(count=60), TAU, torch.arange(N) % 3 == 0)
    add_row_products_plain(plain, groups, short_sequences(count=60), TAU, torch.arange(N) % 3 == 0)
    assert all((gram != 1).any() for gram in plain)
    torch.testing.assert_close(fast, plain)


def test_every_row_product_matches_its_twin(monkeypatch):
    monkeypatch.setattr("tempsae.kernels.row_products._BAND", 20)
    codes, plain = short_sequences(count=60), torch.zeros(1, (TAU + 1) * N, (TAU + 1) * N)
    column = torch.arange((TAU + 1) * N)[None]
    add_row_products_plain([plain], [Columns(column % N, column // N)], codes, TAU, torch.zeros(N, dtype=torch.bool))
    assert plain.any()
    torch.testing.assert_close(every_row_product(codes.pieces(100), np.arange(N), TAU).view_as(plain), plain)


def test_gram_kernels_match_their_twins():
    torch.manual_seed(0)
    columns = some_columns()
    table, rows = torch.rand(N, TAU + 1, N), torch.rand(TAU + 1, TAU + 1)
    means = (torch.rand(7, 30), torch.rand(7, 30, TAU + 1), rows + rows.T, columns.lag)
    for fast, plain, arguments in [
        (
            lag_grams.gather,
            lag_grams.gather_plain,
            (table[:14], torch.arange(N).sub(10).clamp(min=-1), columns.source, columns.lag),
        ),
        (lag_grams.centre, lag_grams.centre_plain, means),
    ]:
        one, other = torch.ones(2, 7, 30, 30)
        fast(one, *arguments)
        plain(other, *arguments)
        assert (other != 1).any()
        torch.testing.assert_close(one, other)


@pytest.mark.parametrize("whole", [True, False])
def test_a_slab_matches_its_twin(whole):
    torch.manual_seed(0)
    ahead, behind = torch.randint(1000, (2, N if whole else 15, TAU + 1, N)).float()  # whole numbers do not round
    table, means = lag_grams.LagSums(ahead, None if whole else behind), torch.randint(100, (15, 2 * TAU + 1)).float()
    parts = (table, slice(3, 14), torch.tensor([0, 5, 6, 23]), means[:4], means[4:].T)
    assert torch.equal(lag_grams.slab(*parts, Scratch()), lag_grams.slab_plain(*parts))


def test_screening_matches_its_twin():
    torch.manual_seed(0)
    terms = screening.Terms(
        torch.tensor([0, 1, 9, 30]), *(one[0] for one in vars(some_columns()).values()), torch.randn(30)
    )
    parts = (torch.randn(N, 2 * TAU + 1, 19), terms, torch.rand(TAU + 1, TAU + 1), torch.rand(19))
    torch.testing.assert_close(screening.sizes(*parts, Scratch()), screening.sizes_plain(*parts))


def test_coordinate_descent_matches_its_twin():
    x = torch.randn(5, 40, 11, generator=torch.Generator().manual_seed(0))
    penalty = torch.full((5, 11), 3.0).index_fill(1, torch.tensor([0, 4]), torch.inf)
    fast, plain = torch.zeros(2, 5, 11).index_fill(2, torch.tensor([0]), -1)
    lasso.descend(x.mT @ x, penalty, fast)
    lasso.descend_plain(x.mT @ x, penalty, plain)
    assert plain[:, 1:].any() and not plain[:, 4].any()
    torch.testing.assert_close(fast, plain, atol=2e-4, rtol=0)


@pytest.mark.parametrize("descend", [lasso.descend, lasso.descend_plain])
@pytest.mark.parametrize("seed", range(3))
def test_the_lasso_is_optimal_on_awkward_columns(descend, seed):
    """Strongly correlated, of very different sizes, one a copy, one empty, and from a start that is all wrong."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(6, 400, 60, generator=generator).cumsum(2).flip(2)
    x[:, :, 7], x[:, :, 9] = x[:, :, 1], 0
    x *= 10 ** torch.empty(6, 1, 60).uniform_(-2, 2, generator=generator)
    gram, size = x.mT @ x, x.norm(dim=1)
    penalty = (0.02 * size * size[:, :1]).index_fill(1, torch.tensor([0, 2, 9]), torch.inf)
    u = -size[:, :1] / size.where(size > 0, 1)
    descend(gram, penalty, u)
    share = (lasso.correlations(gram.double(), u.double()) / penalty)[:, 1:]
    assert (u[:, 0] == -1).all() and not u[:, [2, 9]].any() and u[:, 1:].any(1).all()
    assert share.abs().max() < 1.005
    assert ((share - u[:, 1:].sign()) * (u[:, 1:] != 0)).abs().max() < 0.005
