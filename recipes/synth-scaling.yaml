description: The paper's chain at 64 to 1,024 dimensions (appendix A.2.2), with the paper's training.
synth:
  solver: adam
  steps: 50000
  lr: 1.0e-3
  l1_b: 1.0e-5
  l1_m: 1.0e-3
grid:
  synth.dim: [64, 128, 256, 512, 1024]
