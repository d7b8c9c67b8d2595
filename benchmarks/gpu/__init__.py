"""One command that proves a GPU: `python -m benchmarks.gpu`. docs/gpu.md is its manual.

`plan.py` lists the jobs, and `worker.py` runs them. Only the worker imports PyTorch, inside the functions that need it.
"""
