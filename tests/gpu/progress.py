"""The pytest plugin through which `scripts/gpu` chooses tests, and hears of each as it ends."""

import json
import time
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--progress", help="the folder of the files `decided` and `events`")
    parser.addoption("--alone", action="store_true", help="run only the tests marked gpu(alone=True)")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Progress(Path(config.option.progress, "events")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def needs_the_gpu_alone(item):
        return any(marker.kwargs.get("alone") for marker in item.iter_markers("gpu"))

    decided = json.loads(Path(config.option.progress, "decided").read_text())
    items[:] = [
        item for item in items if item.nodeid not in decided and needs_the_gpu_alone(item) == config.option.alone
    ]


class Progress:
    def __init__(self, path):
        self.path = path
        self.started = {}
        self.failures = {}
        self.is_collected = False

    def write(self, name, status, text=""):
        seconds = time.monotonic() - self.started.get(name, time.monotonic())
        with open(self.path, "a") as file:
            print(json.dumps({"name": name, "status": status, "seconds": seconds, "text": text}), file=file)

    def pytest_xdist_node_collection_finished(self, ids):
        if not self.is_collected:  # each worker collects, and so does one that replaces another
            self.is_collected = True
            for name in ids:
                self.write(name, "not run")

    def pytest_collectreport(self, report):
        if not report.passed:
            self.write(report.nodeid, report.outcome, report.longreprtext)

    def pytest_runtest_logstart(self, nodeid):
        self.started[nodeid] = time.monotonic()
        self.write(nodeid, "running")

    def pytest_runtest_logreport(self, report):
        name = report.nodeid
        if report.failed:
            text = report.longreprtext
            if report.when not in ("setup", "call", "teardown"):
                text += "\nIts process crashed, or was ended at the test's time limit."
            self.failures[name] = self.failures.get(name, "") + f"{text}\n{report.capstdout}{report.capstderr}"
            self.write(name, "failed", self.failures[name])
        elif report.skipped:
            self.write(name, "skipped", report.longreprtext if hasattr(report, "wasxfail") else report.longrepr[2])
        elif report.when == "call":
            self.write(name, "passed", report.capstdout)
