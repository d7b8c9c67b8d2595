"""SAELens and sparsify, trained on the batches that tempsae sees. Each returns its reconstruction function."""

import os
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tempsae.fit.joint.plan import Plan

Reconstruct = Callable[[Tensor], Tensor]


def sparsify(batches: Iterator[Tensor], plan: Plan, width: int, device: torch.device) -> Reconstruct:
    """The step of sparsify's Trainer with its defaults. The Trainer itself must be given a language model to run."""
    if device.type == "cpu":
        os.environ["SPARSIFY_DISABLE_TRITON"] = "1"  # its Triton decoder needs a GPU
    else:
        torch.set_float32_matmul_precision("high")
    from schedulefree import ScheduleFreeWrapper
    from sparsify import SparseCoder, SparseCoderConfig
    from sparsify.sign_sgd import SignSGD

    sae = SparseCoder(width, SparseCoderConfig(num_latents=plan.latents, k=plan.topk), device)
    optimiser = ScheduleFreeWrapper(SignSGD(sae.parameters(), lr=5e-3 / (plan.latents / 2**14) ** 0.5), momentum=0.95)
    optimiser.train()
    for step, x in enumerate(batches):
        if step == 0:
            sae.b_dec.data = x.mean(0)
        sae.set_decoder_norm_to_unit_norm()
        sae(x).fvu.backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        optimiser.step()
        optimiser.zero_grad()
    optimiser.eval()
    return lambda x: sae(x).sae_out


def saelens(batches: Iterator[Tensor], plan: Plan, width: int, device: torch.device) -> Reconstruct:
    """SAELens's own trainer, with the learning rate's decay over the last fifth that its tutorial uses."""
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    sparse = device.type == "cpu"  # it advises dense activations under autocast
    config = TopKTrainingSAEConfig(d_in=width, d_sae=plan.latents, k=plan.topk, use_sparse_activations=sparse)
    sae = TopKTrainingSAE(config).to(device)
    schedule = SAETrainerConfig(
        total_training_samples=plan.tokens,
        train_batch_size_samples=plan.batch_size,
        lr=0.1 / width**0.5,  # its default of 3e-4 is for runs a thousand times longer
        lr_end=0.01 / width**0.5,
        lr_decay_steps=plan.steps // 5,
        device=str(device),
        autocast=device.type == "cuda",
    )
    trainer = SAETrainer(schedule, sae, batches)
    for x in batches:
        if trainer.n_training_steps == 0:
            sae.b_dec.data = x.mean(0)
        trainer.step(x)
        trainer.n_training_steps += 1
    return sae


PEERS = {"sparsify": sparsify, "SAELens": saelens}
