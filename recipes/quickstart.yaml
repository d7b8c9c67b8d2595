description: Labelled edges of a small model, from text that ships with Python, in minutes on a CPU.

extract:
  model: pythia-70m-deduped
  layer: 3
train:
aggregate:
probe:
eval:
report:
