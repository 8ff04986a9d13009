"""Provides the text on which the language recipes train when `data.path` is not set."""

from pydoc_data.topics import topics


def python_manual() -> str:
    """Returns the text behind Python's `help()`, without its tables.

    The topics quote each other, so each paragraph is kept only once.
    """
    paragraphs = []
    for _, text in sorted(topics.items()):
        paragraphs += text.strip().split("\n\n")
    prose = [paragraph for paragraph in paragraphs if "+---" not in paragraph]
    return "\n\n".join(dict.fromkeys(prose))
