description: The paper's three-dimensional system (appendix A.2.1), with the paper's training.
synth:
  dim: 3
  solver: adam
  steps: 50000
  lr: 8.0e-3
  l1_b: 1.0e-8
  l1_m: 1.0e-3
