"""One line, row or item of a file, whose columns are found in any letter case."""

import json
from dataclasses import dataclass
from typing import Any

from trainer_app.errors import Refused


def normal_name(name: object) -> str:
    """Returns a column's name as it is compared."""
    return str(name).strip().lower()


@dataclass(slots=True)
class Record:
    """Values by their columns' names. `where` begins a message, as in "a.csv, line 3"."""

    values: dict[str, Any]
    where: str
    is_all_text: bool = False  # as in a CSV, where a list has to be written as JSON

    def __contains__(self, name: str) -> bool:
        return bool(self._names_like(name))

    def get(self, name: str) -> Any:
        """Returns a column's value, or None if there is no such column."""
        names = self._names_like(name)
        if len(names) > 1:
            raise Refused(f"{self.where}, has both {names[0]!r} and {names[1]!r}.\nRename one.")
        if not names:
            return None
        return self.values[names[0]]

    def document(self, field: str) -> str:
        """Returns the text in the column that `data.text_field` names."""
        if field not in self:
            raise self.lacks(field, "Add it, or choose another data.text_field.")
        return self.as_text(self.get(field), repr(field))

    def lacks(self, name: str, fix: str) -> Refused:
        """Returns the error for a missing column, which lists those that there are."""
        names = str(list(self.values))[:300]
        return Refused(f"{self.where}, has no {name!r}, only {names}.\n{fix}")

    def as_text(self, value: Any, what: str) -> str:
        """Returns one of the record's values, and refuses it unless it is valid text."""
        if not isinstance(value, str):
            raise Refused(f"{self.where}: {what} is {shortened(value)}.\nIt must be a string.")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise Refused(
                f"{self.where}, has half of a \\u surrogate pair.\nComplete it or remove it."
            ) from error
        return value

    def _names_like(self, name: str) -> list[str]:
        if name in self.values:
            return [name]
        return [each for each in self.values if normal_name(each) == normal_name(name)]


def shortened(value: Any) -> str:
    """Returns the beginning of a value, for a message."""
    return json.dumps(value, default=repr)[:40]
