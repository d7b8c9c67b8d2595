"""The process's own choice of precision neither reaches a fit nor is lost."""

import pytest
import torch

import tempsae
from tempsae import progress


@pytest.fixture(autouse=True)
def usual_precision():
    yield
    torch.set_float32_matmul_precision("highest")


def precisions_while(work):
    seen = set()
    with progress.listen(lambda _: seen.add(torch.get_float32_matmul_precision())):
        work()
    return seen


def test_a_command_runs_at_full_precision_and_then_restores_the_users(tmp_path, array_store):
    torch.set_float32_matmul_precision("medium")
    options = {"latents": 16, "topk": 2, "tau": 2, "tokens": 2000, "out": tmp_path}
    assert precisions_while(lambda: tempsae.train(array_store, **options)) == {"highest"}
    assert torch.get_float32_matmul_precision() == "medium"


@pytest.mark.skipif(not hasattr(torch.backends.mkldnn, "matmul"), reason="this PyTorch has only the one switch")
def test_so_it_does_with_a_backends_own_switch():
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    assert precisions_while(lambda: tempsae.synth(dim=3)) == {"highest"}
    assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
