"""Formats names and numbers for people to read."""


def visible(text: str) -> str:
    """Spells out what a terminal would obey or a page would hide.

    That is escape sequences, line breaks and direction marks, among others.
    """
    return "".join(map(_visible_character, text))


def one_line(text: str) -> str:
    """Returns a text with one space for each stretch of white space."""
    return " ".join(text.split())


def format_number(value: float) -> str:
    """Returns a value to four significant digits, or whole from a thousand to a billion."""
    if 1e3 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:#.4g}"


def _visible_character(character: str) -> str:
    if character.isprintable():
        return character
    return ascii(character)[1:-1]
