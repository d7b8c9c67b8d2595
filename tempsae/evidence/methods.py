"""Which causal test suits a run."""

from tempsae.causal.generation import Generation
from tempsae.causal.method import Method
from tempsae.causal.patching import Patching, can_patch
from tempsae.circuits.testing import CircuitTest
from tempsae.graph.edge import Mode
from tempsae.runs.folder import Run


def method_for(run: Run, mode: Mode | None) -> tuple[type[Method], Mode]:
    """With no mode, the most sensitive one that the run allows."""
    if len(run.blocks) > 1:
        return CircuitTest, mode or "ablate"
    mode = mode or ("patch" if can_patch(run.require_site("intervene")) else "ablate")
    return Patching if mode == "patch" else Generation, mode
