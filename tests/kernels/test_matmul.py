"""The dense product by each of its routes, whichever this processor would take."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import tempsae
from tempsae.kernels import integer_product, matmul, shortlist, topk

by_bfloat16, by_int8 = (partial(topk.top, shortlist=name) for name in ("bfloat16", "int8"))


@pytest.fixture(params=[False, True], ids=["plain", "oneDNN"])
def route(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    for name, value in {"ONEDNN": request.param, "_LARGE": 1, "_CELLS": 4000, "_CACHED_CELLS": 4000}.items():
        monkeypatch.setattr(matmul, name, value)
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(300,), (3, 50), (), (0,)])
@pytest.mark.parametrize("strided", [False, True])
@torch.no_grad()
def test_it_matches_its_twin(route, shape, strided):
    parts = [torch.randn(*shape, 48)[..., ::2], torch.randn(24, 40).T, torch.randn(80)[::2]]
    x, weight, bias = parts if strided else (part.contiguous() for part in parts)
    torch.testing.assert_close(matmul.linear(x, weight, bias), nn.functional.linear(x, weight, bias))
    torch.testing.assert_close(matmul.linear(x, weight), x @ weight.T)
    torch.testing.assert_close(matmul.linear(x.double(), weight.double()), x.double() @ weight.double().T)


@torch.no_grad()
def test_the_pieces_make_up_the_whole(route):
    x, weight, bias = torch.randn(300, 24), torch.randn(40, 24), torch.randn(40)
    pieces = [piece.clone() for piece in matmul.in_pieces(x, weight, bias)]
    assert len(pieces) == 3
    torch.testing.assert_close(torch.cat(pieces), x @ weight.T + bias)


@pytest.fixture
def shortlists(monkeypatch):
    monkeypatch.setattr(matmul, "_CACHED_CELLS", 1)
    if not matmul.has_rough():
        pytest.skip("oneDNN has no bfloat16 on this processor")
    torch.manual_seed(0)


def codes_of(top, x, weight, bias, k):
    values, indices = top(x, weight, bias, k)
    assert (indices.sort().values.diff() > 0).all()
    return torch.zeros(len(x), len(weight)).scatter(1, indices, values.relu())


@pytest.mark.parametrize(("n", "k"), [(260, 1), (1601, 25), (3100, 53)])
@pytest.mark.parametrize("shift", [0, -2.5], ids=["k positive", "fewer positive"])
def test_a_bfloat16_shortlist_gives_the_float32_codes(shortlists, n, k, shift):
    x, weight, bias = torch.randn(300, 48), torch.randn(n, 48) / 7, torch.randn(n) / 10 + shift
    torch.testing.assert_close(codes_of(by_bfloat16, x, weight, bias, k), codes_of(topk.top_plain, x, weight, bias, k))


def test_past_the_spare_places_the_choice_is_off_by_bfloat16_s_rounding_at_most(shortlists):
    x, weight, bias = torch.randn(300, 48), torch.randn(3100, 48) / 7, torch.randn(3100) / 10 - 9
    fast, plain = (top(x, weight, bias, 53)[0].sort().values for top in (by_bfloat16, topk.top_plain))
    torch.testing.assert_close(fast, plain, rtol=2**-6, atol=0)


def test_float32_settles_what_bfloat16_cannot_tell_apart(shortlists):
    x, weight, bias = torch.ones(1, 16), torch.zeros(400, 16), torch.zeros(400)
    weight[[7, 90, 200, 310, 399], 0] = 1 + 1e-5 * torch.tensor([0, 1, 2, 4, 3])
    assert next(matmul.in_rough_pieces(x, weight, bias)).unique().tolist() == [0, 1]
    assert sorted(by_bfloat16(x, weight, bias, 2)[1][0].tolist()) == [310, 399]


@pytest.mark.parametrize("rows", [1, 300])
def test_an_integer_shortlist_gives_nearly_all_of_the_float32_codes(monkeypatch, rows):
    monkeypatch.setattr(integer_product, "_ROWS", 256)
    torch.manual_seed(0)
    sizes = torch.ones(640).index_fill(0, torch.tensor([3, 99]), 40).index_fill(0, torch.tensor([7]), 0)
    x, weight, bias = (
        (0.5 + torch.randn(rows, 640)) * sizes,
        torch.randn(1601, 640) / sizes.clamp(min=1),
        torch.randn(1601),
    )
    weight[5] = 0  # a retired feature
    if not integer_product.is_available():
        pytest.skip("this processor is not x86")
    exact, rough = x @ weight.T + bias, torch.cat(list(integer_product.in_pieces(x, weight, bias)))
    assert 0 < (rough - exact).norm() < 0.025 * exact.norm()
    fast, plain = (codes_of(top, x, weight, bias, 25) for top in (by_int8, topk.top_plain))
    assert ((fast != 0) != (plain != 0)).sum() <= 0.001 * 25 * rows
    torch.testing.assert_close(fast[fast != 0], exact[fast != 0], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("bfloat16", "int8", "chosen"), [(3, 0.6, "int8"), (0.5, 0.6, "bfloat16"), (3, 2, "float32"), (3, 0.95, "float32")]
)
def test_a_shortlist_is_chosen_only_if_it_is_clearly_faster(monkeypatch, bfloat16, int8, chosen):
    costs, spent = {"float32": 1, "bfloat16": bfloat16, "int8": int8}, []
    monkeypatch.setattr(topk, "shortlists", lambda *_: list(costs))
    monkeypatch.setattr(topk, "top", lambda *arguments: spent.append(costs[arguments[-1]]))
    now = partial(sum, spent)
    monkeypatch.setattr(shortlist, "time", SimpleNamespace(thread_time=now, perf_counter=now))
    assert shortlist.fastest(torch.empty(2048, 512), 32, 8) == chosen


def test_gradients_still_flow(route):
    x, weight = torch.randn(30, 24, requires_grad=True), torch.randn(40, 24)
    matmul.linear(x, weight).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand_as(x))


def test_extraction_is_unchanged(route, tmp_path, tiny_model, text_file, text_store):
    store = tempsae.extract(model=tiny_model, layer=1, data=text_file, context=32, out=tmp_path / "store").path
    for one, other in zip(tempsae.open_store(store), tempsae.open_store(text_store), strict=True):
        torch.testing.assert_close(one.activations, other.activations, atol=1e-4, rtol=2e-3)
