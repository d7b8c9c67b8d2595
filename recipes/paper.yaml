description: The main run of Song et al. (2025). Its store takes 77 GB.

extract:
  model: pythia-160m-deduped
  layer: 8
  data: pile
  tokens: 50M
  context: 128
train:
  latents: 3072
  topk: 25
  tau: 20
  alpha: 0.1
  beta: 0.01
  lr: 0.01
  weight_decay: 1e-4
  settle: false
  tokens: 50M
  seed: 123
aggregate:
  rank: standardised
  top: 100
probe:
  data: pile
  prompts: 10_000
  threshold: 3.0
eval:
report:
