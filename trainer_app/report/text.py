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


def format_deviation(value: float) -> str:
    """Returns a standard deviation to two significant digits, or whole from ten to a billion."""
    if value == 0 or 9.95 <= value < 1e9:
        return f"{value:,.0f}"
    return f"{value:#.2g}"


def format_seeds(seeds: list[int]) -> str:
    """Returns rising seeds as a list, or as "0–9" if they are more than two in a row."""
    if len(seeds) > 2 and seeds[-1] - seeds[0] == len(seeds) - 1:
        return f"{seeds[0]}–{seeds[-1]}"
    return ",".join(map(str, seeds))


def _visible_character(character: str) -> str:
    if character.isprintable():
        return character
    return ascii(character)[1:-1]
