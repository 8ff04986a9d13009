"""What a command imports before its ranks are about to start."""

import subprocess
import sys

SCRIPT = """
import sys
from types import SimpleNamespace

import trainer_app.commands.command_line
from trainer_app.commands import serving

for name in "train", "evaluate", "predict", "verify", "doctor":
    serving.command_of(SimpleNamespace(config=SimpleNamespace(command=name)))
print(sorted(sys.modules.keys() & {"torch", "pytorch_lightning", "submitit", "msgspec"}))
"""


def test_no_command_imports_anything_slow_before_the_roll_call():
    assert subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout == "[]\n"
