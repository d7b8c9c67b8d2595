description: Labelled edges of a small model, from text that ships with Python, in minutes on a CPU.

extract:
  model: pythia-70m-deduped
  layer: 3
train:
  # A small dictionary, for a small text.
  latents: 1024
  topk: 16
  tokens: 750k
  # With the refit, the joint term gains next to nothing: see docs/results.md.
  alpha: 0
aggregate:
probe:
eval:
  splice_tokens: 2k
report:
