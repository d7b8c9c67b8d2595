"""AdamW, by PyTorch's fused function. Its optimiser class would import the compiler, which takes two seconds."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

BETA1, BETA2, EPS = 0.9, 0.99, 1e-12


class State(NamedTuple):
    """Of one parameter, under the names that a checkpoint keeps."""

    step: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class Adam:
    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        self.weight_decay = weight_decay
        self.state = {one: State(one.new_zeros(()), torch.zeros_like(one), torch.zeros_like(one)) for one in parameters}

    def zero_grad(self) -> None:
        for parameter in self.state:
            parameter.grad = None

    @torch.no_grad()
    def step(self, parameters: Sequence[Tensor], lr: float) -> None:
        """It passes over those that have no `grad`."""
        gradients = {one: one.grad for one in parameters if one.grad is not None}
        states = [self.state[one] for one in gradients]
        adamw(
            params=list(gradients),
            grads=list(gradients.values()),
            exp_avgs=[state.exp_avg for state in states],
            exp_avg_sqs=[state.exp_avg_sq for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state.step for state in states],
            lr=lr,
            beta1=BETA1,
            beta2=BETA2,
            eps=EPS,
            weight_decay=self.weight_decay,
            fused=True,
            amsgrad=False,
            maximize=False,
        )
