"""What the checks found, as one text for all nodes."""

from dataclasses import dataclass, field

from trainer_app.plan.batch import count
from trainer_app.plan.plan import table
from trainer_app.protocol.outcome import Outcome

_NAMED = 6


def listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (
        f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    )


def size(number: float) -> str:
    return f"{number / 2**30:.1f} GiB" if number >= 2**30 else f"{number / 2**20:.0f} MiB"


def rate(per_second: float) -> str:
    return f"{per_second / 1e9:.2f} GB/s" if per_second >= 1e9 else f"{per_second / 1e6:.3g} MB/s"


@dataclass
class Findings:
    """Each text is kept once, with the nodes that it holds for."""

    faults: dict[str, list[str]] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)  # for lack of time

    def fault(self, who: str, text: str) -> None:
        self.faults.setdefault(text, []).append(who)

    def note(self, who: str, text: str) -> None:
        self.notes.setdefault(text, []).append(who)

    def no_time(self, *checks: str) -> None:
        self.unchecked += [check for check in checks if check not in self.unchecked]

    def outcome(self, timeout: float) -> Outcome:
        errors = [f"{listed(nodes)}: {text}" for text, nodes in self.faults.items()]
        rows = [("note", f"{listed(nodes)}: {text}") for text, nodes in self.notes.items()]
        result = (
            count(len(errors), "fault")
            if errors
            else "not all was checked"
            if self.unchecked
            else "no fault"
        )
        if self.unchecked:
            errors.append(
                f"no time to check {', '.join(self.unchecked)} within {timeout:g} s.\nRaise launcher.timeout."
            )
        text = table([*rows, ("result", result)])
        return (
            Outcome("failed", "\n".join(errors), "error", text=text)
            if errors
            else Outcome("finished", text=text)
        )
