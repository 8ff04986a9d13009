import shlex
import textwrap

import pytest
from omegaconf import OmegaConf


class Imported:
    """What an import printed and wrote."""

    def __init__(self, app, started, name):
        self._app = app
        self.said = " ".join(started.text.split())
        self.warnings = " ".join(started.err.split())
        self.command = started.out.splitlines()[-1].removeprefix("train").strip()
        self.text = (app.cwd / "conf" / "experiment" / f"{name}.yaml").read_text()
        self.file = OmegaConf.to_container(OmegaConf.create(self.text))

    def train(self, *overrides, **options):
        """Runs the command that the import printed."""
        assert self.command.startswith("python -m trainer_app ")
        return self._app.train(*shlex.split(self.command)[3:], *overrides, **options)


class Project:
    """A user's project in the test's folder."""

    def __init__(self, app):
        self.app = app
        self._count = 0

    def write(self, files):
        for name, text in files.items():
            path = self.app.cwd / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())

    def imported(self, source, *overrides, **options):
        self._count += 1
        name = f"x{self._count}"
        started = self.app.run("command=import", f"source={source}", f"name={name}", *overrides, **options)
        return Imported(self.app, started, name)

    def refused(self, source, *overrides):
        return self.app.refused("command=import", f"source={source}", "name=x", *overrides)


@pytest.fixture
def project(app):
    return Project(app)
