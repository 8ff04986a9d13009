"""Times steps on a machine whose speed drifts: all sides are alive, and one at a time runs for a moment."""

import time
from contextlib import ExitStack

import psutil
from sides import each

SLICE, ROUNDS = 0.4, 12


def race(sides, warm=50):
    """Each side's mean seconds per step, so that what happens only now and then, such as logging, is in it."""
    with ExitStack() as stack:
        for side in sides.values():
            stack.enter_context(side)
        families = {}
        while len(families) < len(sides):
            time.sleep(0.05)
            for name, side in sides.items():
                if name not in families and side.has_begun(
                    warm[name] if isinstance(warm, dict) else warm
                ):
                    families[name] = side.family()
                    each(families[name], psutil.Process.suspend)
        seconds, steps = dict.fromkeys(sides, 0.0), dict.fromkeys(sides, 0)
        for _ in range(ROUNDS):
            for name, side in sides.items():
                done = len(side.ticks)
                each(families[name], psutil.Process.resume)
                time.sleep(SLICE)
                side.reach(done + 3)
                each(families[name], psutil.Process.suspend)
                ticks = side.ticks[done:]  # without the step that was suspended
                seconds[name] += ticks[-1] - ticks[0]
                steps[name] += len(ticks) - 1
    return {name: seconds[name] / steps[name] for name in sides}
