"""Recipes and sweeps: `run`, the one command that calls the others."""

from tempsae.commands import command
from tempsae.results import RunResult
from tempsae.settings.recipe import RunSettings


@command("run", RunSettings)
def run(settings: RunSettings) -> RunResult:
    """Run a recipe's steps in order, skipping finished ones."""
    from tempsae.pipeline.running import run_recipe

    return run_recipe(settings)
