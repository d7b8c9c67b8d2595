"""The jobs, in order. The checks come first, so they also compile the kernels before anything is timed."""

from importlib.util import find_spec

from benchmarks.gpu import checks, inputs, suite, timings
from benchmarks.gpu.records import Job, Setting

MACHINE, STAGE_1 = "machine", "time stage 1"


def jobs() -> list[Job]:
    store = "time extract" if find_spec("nnsight") else "time a plain pass"
    return [
        Job(MACHINE, _machine),
        Job("model", inputs.save_model, MACHINE),
        Job("reference", checks.reference, "model"),
        Job("check extract", checks.extract, "reference", needs="nnsight"),
        Job("check stage 1", checks.stage_1, "reference"),
        Job("check refit", checks.refit, "reference"),
        Job("check aggregate", checks.aggregate, "reference"),
        Job("check probe", checks.probe, "reference"),
        Job("check eval", checks.evaluate, "reference"),
        Job("check splicing", checks.splice, "reference", needs="nnsight"),
        Job("check intervene", checks.intervene, "reference", needs="nnsight"),
        Job("check synth", checks.synth, MACHINE),
        Job("report", checks.report, "reference"),
        Job("tests/test_cuda.py", suite.cuda_tests, MACHINE),
        Job(store, timings.extract, "model"),
        Job(STAGE_1, timings.stage_1, store),
        Job("time refit", timings.refit, store),
        Job("time aggregate", timings.aggregate, "time refit"),
        Job("time probe", timings.probe, "time refit"),
        Job("time eval", timings.evaluate, "time refit"),
        Job("time synth", timings.synth, MACHINE),
    ]


def _machine(setting: Setting) -> str:
    import torch

    if setting.device == "cpu":
        device = "the CPU, so each check compares it with itself"
    elif (index := torch.device(setting.device).index or 0) < torch.cuda.device_count():
        device = torch.cuda.get_device_name(index)
    else:
        raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU {index}. Use --device cpu to try this command")
    return f"{device}; PyTorch {torch.__version__}; CPU threads: {torch.get_num_threads()}"
