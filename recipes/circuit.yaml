description: A tested circuit through three blocks of a small model, from text that ships with Python, in minutes on a CPU.

extract:
  model: pythia-70m-deduped
  layer: [1, 2, 3]
  tokens: 300k
train:
  # A small dictionary at each block. The circuit needs only the features, and not their relations within a block.
  latents: 768
  topk: 16
  tokens: 600k
  tau: 1
  alpha: 0
  refit: false
circuit:
  firings: 24
  context_tokens: 4k
aggregate:
  min_lag: 2
  top: 40
probe:
intervene:
  samples: 24
report:
