"""Attributions of format 1 have today's files. They do not record how the answers were joined, so none is trusted."""

from tempsae.artifacts import folders


def doubts(header: folders.Header) -> list[str]:
    """Why a saved attribution needs a new test, if it does."""
    if header.format_version > 1:
        return []
    return [
        "An earlier release could join an answer to its prompt without its space, find no behaviour in pairs that "
        "cannot show one, or give estimates that swaps refute. Run `tempsae attribute` again, with --overwrite to "
        "replace this folder."
    ]
