"""On a CPU, a network's layers give way to ones that compute the same thing faster. Their twin is the network itself.

GPT-2 has a linear layer of its own, and spells its GELU out in eight steps. `SparseBackward` knows only PyTorch's.
The weights stay as they are, since a store records their fingerprint.
"""

from torch import Tensor, nn

from tempsae.kernels import matmul


def use_in(network: nn.Module) -> None:
    from transformers.activations import NewGELUActivation
    from transformers.pytorch_utils import Conv1D

    faster = {nn.Linear: _Linear, Conv1D: _Transposed, NewGELUActivation: lambda _: nn.GELU(approximate="tanh")}
    for name, module in list(network.named_modules()):
        if type(module) in faster:
            network.set_submodule(name, faster[type(module)](module))


class _Linear(nn.Linear):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, input: Tensor) -> Tensor:
        return matmul.linear(input, self.weight, self.bias)


class _Transposed(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, input: Tensor) -> Tensor:
        return matmul.linear(input, self.weight.T, self.bias)
