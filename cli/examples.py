"""The examples that end each command's help."""

EXAMPLES = {
    "tempsae": (
        "tempsae run quickstart",
        "tempsae extract --model pythia-160m-deduped | tempsae train - | tempsae probe -",
    ),
    "run": (
        "tempsae run quickstart",
        "tempsae run quickstart --set extract.data=notes.txt --set train.topk=32",
        "tempsae run paper-grid --index 7 --out runs/grid",
    ),
    "extract": (
        "tempsae extract --model pythia-160m-deduped",
        "tempsae extract --model gpt2 --layer 6 --data pile --tokens 5M --out stores/gpt2",
        "tempsae extract --from-array activations.npy",
    ),
    "train": (
        "tempsae train stores/gpt2 --latents 3072 --topk 25 --tau 20 --out runs/gpt2",
        "tempsae train stores/gpt2 --sae my-sae --keep 2000",
        "tempsae train --model pythia-160m-deduped --data pile --tokens 50M",
    ),
    "aggregate": ("tempsae aggregate runs/gpt2", "tempsae aggregate runs/gpt2 --min-lag 3 --top 50"),
    "probe": ("tempsae probe runs/gpt2", "tempsae probe runs/gpt2 --data notes.txt --threshold 2"),
    "eval": ("tempsae eval runs/gpt2", "tempsae eval runs/seed-123 --against runs/seed-456"),
    "intervene": ("tempsae intervene runs/gpt2 --top 20",),
    "report": ("tempsae report runs/gpt2", "tempsae report runs/seed-123 runs/seed-456 --out seeds.html"),
    "export": (
        "tempsae export runs/gpt2 --out my-sae",
        "tempsae export runs/gpt2 --format csv --out edges",
    ),
    "synth": ("tempsae synth --dim 64", "tempsae synth --dim 3 --solver adam --out runs/planted"),
    "info": ("tempsae info runs/gpt2", "tempsae info stores/gpt2 --verify"),
}
