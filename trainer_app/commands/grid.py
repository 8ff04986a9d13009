"""The jobs of a grid sweep, in the order of Hydra's basic sweeper. They are counted before they are listed."""

import itertools
import math
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep

from trainer_app.config import verbatim
from trainer_app.errors import Refused

MOST_JOBS = 10_000


def expand(arguments: list[str], loader: Any) -> list[list[str]]:
    """Each job's overrides. Of two overrides of one key, the later counts."""
    parsed = OverridesParser.create(config_loader=loader).parse_overrides(
        [verbatim.quote(each) for each in arguments]
    )
    axes = {override.get_key_element(): override for override in parsed}
    sizes = {key: _size(override) for key, override in axes.items()}
    for key, size in sizes.items():
        if size == 0:
            raise Refused(
                f"{axes[key].input_line} gives no values, so the sweep has no jobs.\nGive at least one."
            )
    total = math.prod(sizes.values())
    if total > MOST_JOBS:
        factors = " × ".join(f"{size:,} of {key}" for key, size in sizes.items() if size > 1)
        raise Refused(
            f"the sweep has {total:,} jobs ({factors}), and the limit is {MOST_JOBS:,}.\n"
            "Sweep fewer values, split it into several commands, or sample it with hydra/sweeper=optuna."
        )
    choices = [[f"{key}={value}" for value in _values(override)] for key, override in axes.items()]
    return [list(combination) for combination in itertools.product(*choices)]


def _size(override: Override) -> int:
    if override.is_interval_sweep():
        raise Refused(
            f"{override.input_line} is an interval, which a grid cannot list.\n"
            "Give values or a range(), or add hydra/sweeper=optuna."
        )
    sweep: Any = override.value()
    if not isinstance(sweep, RangeSweep):
        return len(_values(override))
    assert sweep.start is not None and sweep.stop is not None
    try:
        return max(0, math.ceil((sweep.stop - sweep.start) / sweep.step))
    except (ArithmeticError, ValueError):
        raise Refused(
            f"{override.input_line} never ends.\nGive finite ends, and a step other than 0."
        ) from None


def _values(override: Override) -> list[str]:
    if override.is_sweep_override():
        return list(override.sweep_string_iterator())
    return [override.get_value_element_as_str()]
