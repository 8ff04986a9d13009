"""W&B's search for a key, which needs no server."""

import sys

import pytest

from trainer_app.compat.wandb import has_credentials

SERVER = "127.0.0.1:1"


def exit_with_the_answer():
    import wandb

    found = has_credentials()
    wandb.teardown()
    sys.exit(10 + found)


@pytest.mark.parametrize(
    ("file", "entry", "env", "found"),
    [
        (".netrc", f"machine {SERVER}", {}, True),
        ("_netrc", "default", {}, True),
        ("keys", f"machine {SERVER}", {"NETRC": "~/keys"}, True),
        (".netrc", "machine another", {}, False),
    ],
)
def test_a_netrc_that_others_may_read_counts(app, file, entry, env, found):
    (app.cwd / file).write_text(f"{entry}\n  login user\n  password {'a' * 40}\n")
    (app.cwd / file).chmod(0o644)
    usual = {"HOME": app.cwd, "NETRC": None, "WANDB_API_KEY": None, "WANDB_BASE_URL": f"http://{SERVER}"}
    app.call(exit_with_the_answer, env=usual | env).wait(10 + found)
