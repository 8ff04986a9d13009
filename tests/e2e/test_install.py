"""The package works from a wheel, an editable install and a git URL, in any directory."""

import shutil
import site
import subprocess
import sys
import venv

import pytest

from tests.harness import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("way", ["wheel", "editable", "git"])
def test_installed(app, tmp_path, way):
    source, home = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "outputs", "tests", "__pycache__"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Source"]:
        subprocess.run(["git", *command], cwd=source, check=True, timeout=60)
    venv.create(home)
    # A folder in a .pth file gives the dependencies, but not the editable install of this checkout.
    (next(home.glob("lib/*/site-packages")) / "zz.pth").write_text("\n".join(site.getsitepackages()))
    target = {"wheel": [source], "editable": ["-e", source], "git": [f"git+file://{source}"]}[way]
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        home / "bin" / "python",
        "install",
        "--no-deps",
        "--ignore-installed",
    ]
    app.shell(*pip, *target, env={"PYTHONPATH": None}).wait()
    if way != "editable":
        shutil.rmtree(source)
    program, clean = home / "bin" / "trainer-app", {"PYTHONPATH": None}
    app.shell(program, "-m", "seed=1,2", "trainer.max_steps=2", "trainer.devices=2", "run_dir=sweep", env=clean).wait()
    app.shell(program, "command=report", "run_dir=sweep", env=clean).wait()
    assert app["sweep/seed-2"].result["global_step"] == 2
    assert (app.cwd / "sweep" / "report.html").exists()
    where = app.shell(
        home / "bin" / "python", "-c", "import trainer_app; print(trainer_app.__file__)", env=clean
    ).wait()
    assert where.out.startswith(str(tmp_path))
