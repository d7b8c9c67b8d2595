"""The dense product by each of its routes, whichever this processor would take."""

import pytest
import torch
from torch import nn

import tempsae
from tempsae import linear


@pytest.fixture(params=[False, True], ids=["plain", "oneDNN"])
def route(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    for name, value in {"ONEDNN": request.param, "_LARGE": 1, "_CELLS": 4000, "_CACHED_CELLS": 4000}.items():
        monkeypatch.setattr(linear, name, value)
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(300,), (3, 50), (), (0,)])
@pytest.mark.parametrize("strided", [False, True])
@torch.no_grad()
def test_it_matches_its_twin(route, shape, strided):
    parts = [torch.randn(*shape, 48)[..., ::2], torch.randn(24, 40).T, torch.randn(80)[::2]]
    x, weight, bias = parts if strided else (part.contiguous() for part in parts)
    torch.testing.assert_close(linear.linear(x, weight, bias), nn.functional.linear(x, weight, bias))
    torch.testing.assert_close(linear.linear(x, weight), x @ weight.T)
    torch.testing.assert_close(linear.linear(x.double(), weight.double()), x.double() @ weight.double().T)


@torch.no_grad()
def test_the_pieces_make_up_the_whole(route):
    x, weight, bias = torch.randn(300, 24), torch.randn(40, 24), torch.randn(40)
    pieces = [piece.clone() for piece in linear.in_pieces(x, weight, bias)]
    assert len(pieces) == 3
    torch.testing.assert_close(torch.cat(pieces), x @ weight.T + bias)


def test_gradients_still_flow(route):
    x, weight = torch.randn(30, 24, requires_grad=True), torch.randn(40, 24)
    linear.linear(x, weight).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand_as(x))


def test_extraction_is_unchanged(route, tmp_path, tiny_model, text_file, text_store):
    store = tempsae.extract(model=tiny_model, layer=1, data=text_file, context=32, out=tmp_path / "store").path
    for one, other in zip(tempsae.open_store(store), tempsae.open_store(text_store), strict=True):
        torch.testing.assert_close(one.activations, other.activations, atol=1e-4, rtol=2e-3)
