"""Builders of tiny things to test on."""

import subprocess
import sys
from functools import cache

import numpy as np

import tempsae

END = "<|endoftext|>"
TRAINING = {"latents": 96, "topk": 4, "tau": 4, "tokens": "60k", "batch_size": 256}
PHRASES = [
    "United States",
    "New York",
    "ad hoc",
    "red and blue",
    "to be sure",
    "cat",
    "dog",
    "runs",
    "over",
    "hill",
    "river",
    "</script>",
    "a<b",
    "&amp;",
    "\n",
    "\x1b[31m",
    "日本語 🙂 naïve",
    "=SUM(A1)",
]
COMMAND = [sys.executable, "-m", "tempsae_cli"]


def documents(count, seed=0):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(PHRASES, generator.integers(8, 50))) for _ in range(count)]


@cache
def tokenizer():
    """Byte-level BPE that knows the ASCII phrases, so other characters fall into several tokens."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    text = " " + " ".join(phrase for phrase in PHRASES if phrase.isascii())
    bpe.train_from_iterator([text] * 3, vocab_size=400, special_tokens=[END], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, bos_token=END, eos_token=END)


def network(family, seed=0, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "max_position_embeddings": 256,
    }
    if family in ("llama", "gemma2"):
        shape |= {"num_key_value_heads": 2, "head_dim": 16}
    if family not in ("gpt2", "gptj"):
        shape["intermediate_size"] = 64
    if family == "gptj":
        shape["rotary_dim"] = 8
    special = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(family, **{"vocab_size": len(tokenizer()), **shape, **special, **changes})
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config).eval()


def scrambled(model):
    """Fresh gains and biases are 1 and 0, which would hide a misread one."""
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += 0.3 * weight.data.new_empty(weight.shape).normal_()
    return model


def save_model(folder, family):
    return save_network(folder, network(family))


def save_network(folder, model):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def store_of(array, folder):
    np.save(folder / "array.npy", array)
    return tempsae.extract(from_array=folder / "array.npy", out=folder / "store").path


def command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def flags(settings):
    return [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", str(value))]


def token_sae(folder, words):
    """For the input of the tiny GPT-NeoX's block 0: feature i is 1 on words[i], and 0 on the others."""
    import torch
    from sae_lens import StandardSAE, StandardSAEConfig

    vectors = network("gpt_neox").get_input_embeddings().weight.detach()
    vectors = vectors[tokenizer()("".join(f" {word}" for word in words))["input_ids"]]
    sae = StandardSAE(StandardSAEConfig(d_in=vectors.shape[1], d_sae=len(words)))
    sae.W_enc.data, sae.W_dec.data = 2 * torch.linalg.pinv(vectors).contiguous(), vectors.clone()
    sae.b_enc.data -= 1
    sae.save_model(folder)


def judged(run, edges):
    """Edges or links of a run with their held-out evidence, which is not saved."""
    from tempsae.evidence.held_out import count_rows, held_out_rows
    from tempsae.graph.keys import Key
    from tempsae.runs.folder import Run
    from tempsae.runs.graph import Graph

    graph = Graph(Run(run))
    links = graph.run.weights.links([Key(edge.source, edge.target, edge.lag_low, edge.lag_high) for edge in edges])
    rows = zip(count_rows(graph.run, links), held_out_rows(graph.run, links), strict=True)
    return graph.edges(links, [one | other for one, other in rows])
