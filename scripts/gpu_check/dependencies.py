"""Finds the packages that a machine lacks, and brings them as wheels without installing any."""

import ast
import re
import subprocess
import sys
import tempfile
import venv
import zipfile
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).resolve().parents[2]

# Versions by name. None stands for a version that is not known, and is taken to fit.
Installed = Mapping[str, str | None]

_TEST_TOOLS = ("pytest>=8", "pytest-timeout>=2", "pytest-xdist>=3")
_LEFT_OUT = ("plotly", "pyarrow", "wandb")  # Over 90 MB, which nothing that runs here imports.
WITH_LIGHTNING: Installed = dict.fromkeys(
    ["torch", "pytorch-lightning", "torchmetrics"]
    + ["numpy", "packaging", "pyyaml", "tqdm", "typing-extensions"]
)
_GLIBC_MINORS = range(17, 29)  # Wheels for these run on any Linux that torch runs on.


class Lacking(Exception):
    """Something is missing. The text says what, and how to get it."""


def required() -> list[Requirement]:
    """Returns what the tests and the benchmark need. Python 3.10 has no TOML parser."""
    project = (ROOT / "pyproject.toml").read_text()
    listed = re.search(r"^dependencies = (\[.*?^\])", project, re.MULTILINE | re.DOTALL)[1]
    requirements = map(Requirement, [*ast.literal_eval(listed), *_TEST_TOOLS])
    return [each for each in requirements if each.name not in _LEFT_OUT]


def installed_here() -> Installed:
    """Returns the packages that this interpreter finds."""
    versions = {}
    for package in metadata.distributions():
        if name := package.metadata.get("Name"):
            versions.setdefault(canonicalize_name(name), package.version)
    return versions


def installed_by_list(path: Path) -> Installed:
    """Reads the output of `pip freeze`, or names with commas or line breaks between them."""
    versions = {}
    for item in re.split(r"[,\n]", path.read_text()):
        try:
            requirement = Requirement(item.strip())
        except InvalidRequirement:  # a comment, an empty line or an editable install
            continue
        pinned = [each.version for each in requirement.specifier if each.operator == "=="]
        versions[canonicalize_name(requirement.name)] = next(iter(pinned), None)
    return versions


def is_met(requirement: Requirement, installed: Installed) -> bool:
    """Returns whether a fitting version is installed."""
    name = canonicalize_name(requirement.name)
    if name not in installed:
        return False
    version = installed[name]
    return version is None or requirement.specifier.contains(version, prereleases=True)


def missing_wheels(
    installed: Installed, get_wheel: Callable[[Requirement], Path], markers: Mapping[str, str]
) -> list[Path]:
    """Returns a wheel for each requirement that is not met, and for what those need in turn.

    Pip's own resolver cannot be told what another machine has, and would fetch torch again.
    """
    wheels = []
    versions = dict(installed)
    queue = required()
    while queue:
        requirement = queue.pop(0)
        if is_met(requirement, versions):
            continue
        if requirement.name == "torch":
            raise Lacking(
                f"{requirement} is missing. Install the build that fits the GPU's driver."
            )
        wheel = get_wheel(requirement)
        wheels.append(wheel)
        name, version, _, _ = parse_wheel_filename(wheel.name)
        versions[name] = str(version)
        queue += _needs(wheel, requirement.extras, markers)
    return wheels


def _needs(wheel: Path, extras: set[str], markers: Mapping[str, str]) -> list[Requirement]:
    [package] = metadata.distributions(path=[str(wheel)])
    needs = []
    for need in map(Requirement, package.requires or []):
        settings = [{**markers, "extra": extra} for extra in ("", *extras)]
        if need.marker is None or any(map(need.marker.evaluate, settings)):
            need.marker = None
            needs.append(need)
    return needs


def download(folder: Path, installed: Installed, python: str, machine: str) -> list[Path]:
    """Puts the wheels that a Linux machine lacks into a folder, and returns them."""
    platforms = [f"--platform=manylinux_2_{minor}_{machine}" for minor in _GLIBC_MINORS]
    platforms.append(f"--platform=manylinux2014_{machine}")
    for_target = ["download", "--only-binary=:all:", f"--python-version={python}", *platforms]
    folder.mkdir(parents=True, exist_ok=True)

    def fetch(requirement: Requirement) -> Path:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            done = _pip(*for_target, f"--dest={scratch}", str(requirement))
            if done.returncode:  # Hydra's parser, for one, is published only as source.
                _pip("wheel", f"--wheel-dir={scratch}", str(requirement))
            pattern = "*-none-any.whl" if done.returncode else "*.whl"
            for wheel in Path(scratch).glob(pattern):
                print(wheel.name, flush=True)
                return wheel.replace(folder / wheel.name)
        raise Lacking(
            f"pip finds no {requirement} for Python {python} on {machine}:\n{done.stderr}"
        )

    markers = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "platform_machine": machine,
        "platform_system": "Linux",
        "sys_platform": "linux",
    }
    return missing_wheels(installed, fetch, markers)


def _pip(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "pip", *arguments, "--no-deps", "--quiet"]
    return subprocess.run(command, capture_output=True, text=True)


def find_wheel(folder: Path, requirement: Requirement) -> Path | None:
    """Returns a wheel of the folder that meets the requirement and runs here."""
    supported = set(sys_tags())
    for wheel in sorted(folder.glob("*.whl"), reverse=True):
        name, version, _, tags = parse_wheel_filename(wheel.name)
        if tags & supported and is_met(requirement, {name: str(version)}):
            return wheel
    return None


def make_environment(folder: Path, wheels: list[Path]) -> Path:
    """Returns a Python that has the wheels, this checkout, and behind them all that this one has.

    Unlike PYTHONPATH, that also reaches the processes for which a test sets its own.
    """
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/python*/site-packages")
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(packages)
    own_folder = str(Path(__file__).resolve().parent)
    inherited = [entry for entry in sys.path if entry != own_folder]
    lines = [f"import site; site.addsitedir({entry!a})\n" for entry in [str(ROOT), *inherited]]
    (packages / "inherited.pth").write_text("".join(lines))
    # Some packages install a stray `tests`, which would hide ours since that has no __init__.py.
    (packages / "tests").mkdir(exist_ok=True)
    (packages / "tests" / "__init__.py").write_text(f"__path__ = [{str(ROOT / 'tests')!a}]\n")
    return folder / "bin" / "python"
