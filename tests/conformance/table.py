"""Reads the table of differences in docs/lightning.md."""

import re
from dataclasses import dataclass

from tests.harness import ROOT


@dataclass(frozen=True)
class Row:
    topic: str
    stock: str
    here: str
    told: str

    def check(self, said):
        """Fails unless the product's output has the words that the row quotes."""
        said = " ".join(said.split())
        assert [words for words in re.findall("`(.*?)`", self.told) if words not in said] == [], said


def _read():
    lines = re.findall(r"(?m)^\| (.*)\|$", (ROOT / "docs" / "lightning.md").read_text())
    rows = [Row(*map(str.strip, line.split("|"))) for line in lines[1:]]
    return {row.topic: row for row in rows}


ROWS = _read()
# The names of Lightning's that the table speaks of.
LISTED = {name for row in ROWS.values() for name in re.findall(r"`(?:trainer\.)?(\w+)`", row.stock + row.here)}
