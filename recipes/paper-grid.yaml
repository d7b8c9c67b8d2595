description: The grid of Song et al. (2025), whose 108 runs share one store of 77 GB.

extract:
  model: pythia-160m-deduped
  layer: 8
  data: pile
  tokens: 50M
  context: 128
train:
  alpha: 0.1
  lr: 0.01
  weight_decay: 1e-4
  settle: false
  tokens: 50M
aggregate:
  rank: standardised
  top: 100
probe:
  data: pile
  prompts: 10_000
  threshold: 3.0
eval:
report:

grid:
  train.latents: [768, 3072, 6144]
  train.tau: [5, 20]
  train.topk: [0, 25, 100]
  train.beta: [0.1, 0.01]
  train.seed: [123, 456, 789]
