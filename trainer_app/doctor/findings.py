"""Collects what the checks found, and turns it into one text for all nodes."""

from dataclasses import dataclass, field

from trainer_app.doctor.formatting import format_names
from trainer_app.phrases import count
from trainer_app.plan.plan import table
from trainer_app.protocol.outcome import Outcome


@dataclass
class Findings:
    """The faults, which fail the command, and the notes, which do not.

    Each text is kept once, with the names of the nodes that it holds for.
    """

    faults: dict[str, list[str]] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)  # for lack of time

    def add_fault(self, node_name: str, text: str) -> None:
        """Records something that must be fixed. The text ends with the fix."""
        self.faults.setdefault(text, []).append(node_name)

    def add_note(self, node_name: str, text: str) -> None:
        """Records something that works, but that the user may not expect."""
        self.notes.setdefault(text, []).append(node_name)

    def add_unchecked(self, subject: str) -> None:
        """Records that there was no time to check something, such as "the ports"."""
        if subject not in self.unchecked:
            self.unchecked.append(subject)

    def outcome(self, timeout: float) -> Outcome:
        """Returns how the command ends: it fails for a fault, and for anything left unchecked."""
        rows = [("note", line) for line in _with_node_names(self.notes)]
        rows.append(("result", self._summary()))
        errors = _with_node_names(self.faults)
        if self.unchecked:
            errors.append(
                f"no time to check {', '.join(self.unchecked)} within {timeout:g} s.\n"
                "Raise launcher.timeout."
            )
        if errors:
            return Outcome("failed", "\n".join(errors), "error", text=table(rows))
        return Outcome("finished", text=table(rows))

    def _summary(self) -> str:
        if self.faults:
            return count(len(self.faults), "fault")
        if self.unchecked:
            return "not all was checked"
        return "no fault"


def _with_node_names(nodes_by_text: dict[str, list[str]]) -> list[str]:
    return [f"{format_names(names)}: {text}" for text, names in nodes_by_text.items()]
