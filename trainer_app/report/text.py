"""Names and numbers as people read them."""


def visible(text: str) -> str:
    """Spell out what a terminal would obey or a page would hide: escapes, line breaks, direction marks."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:#.4g}"
