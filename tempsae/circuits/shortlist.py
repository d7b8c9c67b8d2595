"""A batch's loss from a shortlist of the vocabulary, since the output matrix is most of a small model's work.

The softmax needs a sum over all tokens. The likely ones are all kept, and the others are drawn, each counting for 1
over its chance. The plain twin is the whole vocabulary.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from tempsae.base import devices
from tempsae.circuits.drawing import evenly, inclusion_chances

SIZE = 4096


class Shortlist:
    def __init__(self, logits: Sequence[Tensor], following: Tensor, start: float) -> None:
        """It serves any prediction that is like one of these [rows, T, vocabulary]. `following` are the true ids."""
        squares = sum(one.float().softmax(-1).square_().sum((0, 1)) for one in logits)
        chances = inclusion_chances(np.sqrt(torch.as_tensor(squares).cpu().numpy()), SIZE)
        chances[following.numpy()] = 1
        ids, device = evenly(chances, start), logits[0].device
        self.ids = devices.send(torch.from_numpy(ids), device)
        self._places = devices.send(torch.from_numpy(np.searchsorted(ids, following.numpy())), device)
        self._log_weights = devices.send(torch.from_numpy(-np.log(chances[ids])).float(), device)

    @contextmanager
    def only(self, head: nn.Module) -> Iterator[None]:
        """Within it, the model's output layer has just these tokens."""
        whole = dict(head.named_parameters(recurse=False))
        try:
            for name, parameter in whole.items():
                setattr(head, name, nn.Parameter(parameter[self.ids.to(parameter.device)], requires_grad=False))
            yield
        finally:
            for name, parameter in whole.items():
                setattr(head, name, parameter)

    def losses(self, logits: Tensor) -> Tensor:
        """[rows, T], from the logits of just these tokens."""
        logits = logits.float()
        return (logits + self._log_weights).logsumexp(-1) - logits.gather(2, self._places[..., None])[..., 0]
