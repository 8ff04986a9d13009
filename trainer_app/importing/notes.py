"""What an import has to tell the user."""

from dataclasses import dataclass, field


@dataclass
class Notes:
    """Collects the lines of the report. Keys are named as the source names them."""

    changes: list[str] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # the keys, by reason
    warnings: list[str] = field(default_factory=list)

    def change(self, text: str) -> None:
        """Notes a setting that is kept in another form."""
        self.changes.append(text)

    def leave_out(self, key: str, reason: str) -> None:
        """Notes a setting that the file lacks, and that does not change what is trained."""
        self.left_out.setdefault(reason, []).append(key)

    def warn(self, text: str) -> None:
        """Notes something that may make the experiment train otherwise than the source."""
        if text not in self.warnings:
            self.warnings.append(text)
