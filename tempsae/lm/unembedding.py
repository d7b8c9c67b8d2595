"""The direct path from the residual stream to the logits, for naming the tokens that a direction promotes."""

import torch
from torch import Tensor

from tempsae.errors import InputError
from tempsae.lm import hub
from tempsae.lm.checkpoint import Checkpoint
from tempsae.lm.site import Site


@torch.no_grad()
def unembedding(site: Site, trust_remote_code: bool = False) -> Tensor | None:
    """[vocabulary, d]: the output matrix, with the final norm's gain and centring folded in. No block is loaded.

    None if the model is not on this machine, or the site's directions are not those of the residual stream.
    """
    if not site.in_stream or not (folder := hub.local_folder(site.model, site.revision)):
        return None
    try:
        site.require_unchanged()
        checkpoint = Checkpoint(str(folder), None, trust_remote_code)
        network = checkpoint.load("float32", blocks=0)
    except InputError:
        return None
    text, head = network.get_submodule(checkpoint.layout.text), network.get_output_embeddings()
    norms = [module for module in text.children() if "Norm" in type(module).__name__]
    if not norms or head not in network.children() or head.weight.shape[1] != site.width:
        return None
    # Families store the gain in different ways, so it is measured, on a vector that normalising only scales.
    norm, signs = norms[-1], torch.tensor([1.0, -1.0]).repeat(site.width)[None, None, : site.width]
    matrix = head.weight.data.mul_((norm(100 * signs) - norm(-100 * signs))[0] / (2 * signs[0]))
    if torch.allclose(norm(signs + 1), norm(signs), atol=1e-3):
        matrix -= matrix.mean(1, keepdim=True)
    return matrix
