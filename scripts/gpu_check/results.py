"""The results file, which is written anew after each change, so that it is whole at any moment."""

import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

_GOOD = ("passed", "skipped")


@dataclass
class Check:
    """One test, or one run of the benchmark."""

    status: str = "not run"
    seconds: float = 0.0
    text: str = ""  # why it failed or was skipped, or the figures


class Results:
    """Holds the machine's facts and every check, and keeps the file up to date."""

    def __init__(self, path: Path, title: str) -> None:
        self.path = path
        self.checks: dict[str, Check] = {}
        self._title = f"{title}, {time.strftime('%Y-%m-%d %H:%M')}"
        self._facts: dict[str, str] = {}
        self._is_finished = False
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    @property
    def all_good(self) -> bool:
        """Whether something passed, and nothing failed or was left undone."""
        statuses = [check.status for check in self.checks.values()]
        return "passed" in statuses and all(status in _GOOD for status in statuses)

    @property
    def decided(self) -> list[str]:
        """The names of the checks that have come to their end."""
        return [name for name, check in self.checks.items() if check.status in (*_GOOD, "failed")]

    def describe_machine(self, facts: dict[str, str]) -> None:
        """Records and shows the versions and the devices."""
        self._facts = facts
        for name, value in facts.items():
            print(f"{name:<18} {value}", flush=True)
        self._write()

    def record(self, name: str, check: Check) -> None:
        """Records a check's state, and shows it if it is a result."""
        is_news = check.status != self.checks.get(name, Check()).status
        self.checks[name] = check
        self._write()
        if is_news and check.status not in ("not run", "running"):
            print(f"{check.status:<8} {check.seconds:4.0f} s  {name}", flush=True)

    def finish(self) -> None:
        """Notes that the script has come to its end, and shows the sum."""
        self._is_finished = True
        self._write()
        print(f"{self._summary()} See {self.path}", flush=True)

    def _summary(self) -> str:
        counts = Counter(check.status for check in self.checks.values())
        text = ", ".join(f"{count} {status}" for status, count in counts.items()) or "Nothing ran"
        if self._is_finished:
            return f"{text}."
        return f"{text}. The script is still running, or was cut off."

    def _write(self) -> None:
        lines = [f"# {self._title}", "", self._summary(), ""]
        lines += [f"- {name}: {value}" for name, value in self._facts.items()]
        lines += ["", "| Result | Seconds | Check |", "|---|---|---|"]
        for name, check in self.checks.items():
            lines.append(f"| {check.status} | {check.seconds:.0f} | `{name}` |")
        for name, check in self.checks.items():
            if check.text:
                lines += ["", f"## {check.status}: `{name}`", ""]
                lines += [f"    {line}" for line in check.text.strip("\n").splitlines()]
        unfinished = self.path.with_name(f".{self.path.name}.partial")
        unfinished.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="replace")
        unfinished.replace(self.path)
