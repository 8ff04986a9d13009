"""Lists the jobs of a grid sweep, in the order of Hydra's basic sweeper.

The jobs are counted before they are listed, so that a huge grid is refused at once.
"""

import itertools
import math
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep

from trainer_app.config import verbatim
from trainer_app.errors import Refused

MAX_JOBS = 10_000


def expand(arguments: list[str], loader: Any) -> list[list[str]]:
    """Returns each job's overrides. Of two overrides of one key, the later counts.

    `loader` is Hydra's config loader, which lists the options of a `glob()`.
    """
    parser = OverridesParser.create(config_loader=loader)
    overrides = parser.parse_overrides([verbatim.quote(argument) for argument in arguments])
    axes = {override.get_key_element(): override for override in overrides}
    _check_size(axes)

    choices = []
    for key, override in axes.items():
        choices.append([f"{key}={value}" for value in _list_values(override)])
    return [list(combination) for combination in itertools.product(*choices)]


def _check_size(axes: dict[str, Override]) -> None:
    """Refuses a grid that has no jobs, or too many."""
    sizes = {key: _count_values(override) for key, override in axes.items()}
    for key, size in sizes.items():
        if size == 0:
            raise Refused(
                f"{axes[key].input_line} gives no values, so the sweep has no jobs.\n"
                "Give at least one."
            )
    num_jobs = math.prod(sizes.values())
    if num_jobs > MAX_JOBS:
        factors = " × ".join(f"{size:,} of {key}" for key, size in sizes.items() if size > 1)
        raise Refused(
            f"the sweep has {num_jobs:,} jobs ({factors}), and the limit is {MAX_JOBS:,}.\n"
            "Sweep fewer values, split it into several commands, "
            "or sample it with hydra/sweeper=optuna."
        )


def _count_values(override: Override) -> int:
    """Returns the number of values that an override takes, without listing a range."""
    if override.is_interval_sweep():
        raise Refused(
            f"{override.input_line} is an interval, which a grid cannot list.\n"
            "Give values or a range(), or add hydra/sweeper=optuna."
        )
    sweep: Any = override.value()
    if not isinstance(sweep, RangeSweep):
        return len(_list_values(override))
    assert sweep.start is not None and sweep.stop is not None
    try:
        return max(0, math.ceil((sweep.stop - sweep.start) / sweep.step))
    except (ArithmeticError, ValueError):
        raise Refused(
            f"{override.input_line} never ends.\nGive finite ends, and a step other than 0."
        ) from None


def _list_values(override: Override) -> list[str]:
    if override.is_sweep_override():
        return list(override.sweep_string_iterator())
    return [override.get_value_element_as_str()]
