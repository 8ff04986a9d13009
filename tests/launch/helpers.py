"""What the tests of launchers share."""

import random
import re
import socket
from contextlib import suppress

import yaml
from omegaconf import OmegaConf

from tests.oracle import Plain
from tests.project import toy
from trainer_app.config.parse import parse
from trainer_app.launch.rendezvous.membership import JoinRequest

SLOW = "+callbacks.slow._target_=launching.Slow"
AWKWARD = """-x a  b "c" 'd' $HOME $(id) `id`; e & é"""
QUOTED = "'" + AWKWARD.replace("'", "\\'") + "'"  # for Hydra
OPTUNA = [
    "hydra/sweeper=optuna",
    "hydra/sweeper/sampler=grid",
    "hydra.sweeper.n_jobs=3",
    "model._target_=launching.Picky",
    "+model.lr=choice(0.01,0.02,0.05)",
]


def config_of(overrides):
    return parse(OmegaConf.to_container(OmegaConf.from_dotlist(["model._target_=toy.Net", *overrides.split()])))


def join_request(index, count, **changes):
    usual = {
        "per_rank": False,
        "node": None,
        "host": f"host{index}",
        "cpus": "",
        "gpus": "",
        "versions": {},
        "config": {},
    }
    return JoinRequest(index, count, **usual | changes)


def witness(*names):
    return f"+callbacks.witness={{_target_:launching.Witness,names:[{','.join(names)}]}}"


def witnessed(app, key):
    return [seen[key] for seen in toy.recorded(app.cwd, "witness")]


def free_port():
    """Below the range that the kernel hands out, where another test could be given it before it is used."""
    while True:
        port = random.SystemRandom().randrange(10_000, 29_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def check(run, launcher, nodes, devices, **options):
    """The run has this layout, and the plain loop's weights."""
    assert (run.plan["launcher"], run.plan["num_nodes"], run.plan["devices"]) == (launcher, nodes, devices)
    assert run.result["status"] == "finished"
    assert Plain(**options).gap(run) < 1e-9


def table(text):
    """A sweep's last lines, as {job: [status, step, objective]}."""
    rows = re.split(r"^job +status +step.*\n", text, flags=re.MULTILINE)[1].splitlines()
    return {words[0]: words[1:] for words in map(str.split, rows) if len(words) == 4}


def check_optuna(app, started):
    """Of OPTUNA's three trials, one fails."""
    scores = {lr: Plain(lr=lr).val_loss for lr in (0.01, 0.05)}
    best = yaml.safe_load((app.cwd / "sweep" / "optimization_results.yaml").read_text())
    assert best["best_params"] == {"+model.lr": min(scores, key=scores.get)}
    assert abs(best["best_value"] - min(scores.values())) < 1e-6
    statuses = {name: row[0] for name, row in table(started.out).items()}
    assert statuses == {"model.lr-0.01": "finished", "model.lr-0.02": "failed", "model.lr-0.05": "finished"}
    assert "planted fault" in started.text
