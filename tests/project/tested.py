"""A module whose test fails on demand: $TEST_FAULT is raise or SIGTERM."""

import os
import signal
import time

import toy


class Faulty(toy.Net):
    def test_step(self, batch, batch_idx):
        fault = os.environ.get("TEST_FAULT")
        if fault == "raise":
            raise ValueError("planted " + "fault")
        if fault == "SIGTERM":
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(60)
        super().test_step(batch, batch_idx)
