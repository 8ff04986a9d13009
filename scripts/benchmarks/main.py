"""Each row runs its sides in turn, several times over, and prints each side's median and range.

A ratio is the median of the ratios within a turn, so that a slow minute of the machine falls on
both sides.
"""

import argparse
import signal
import sys

from rows import CPU_ROWS, GPU_ROWS, PEERS, Options
from sharding import SHARDING_ROWS
from tokens import TOKEN_ROWS

DEFAULT_ROWS = CPU_ROWS + SHARDING_ROWS + TOKEN_ROWS
ROWS = {row.__name__: row for row in DEFAULT_ROWS + GPU_ROWS}


def parse_arguments() -> argparse.Namespace:
    """Returns the command line's arguments, or exits if they name a row that does not exist."""
    row_names = ", ".join(ROWS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"any of {row_names}; default: all but the GPU's"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--widths", type=int, nargs=2, help="of the two models; default: measured")
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=PEERS,
        default=list(PEERS),
        help="the peers of the rows step and start; default: all",
    )
    arguments = parser.parse_args()
    for name in arguments.rows:
        if name not in ROWS:
            parser.error(f"there is no row {name}; choose from {row_names}")
    return arguments


def main() -> None:
    """Runs the rows that the command line names."""
    arguments = parse_arguments()
    options = Options(arguments.repeats, arguments.peers, arguments.widths)
    # Exiting by an exception ends the sides too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    rows = [ROWS[name] for name in arguments.rows]
    for row in rows or DEFAULT_ROWS:
        row(options)


if __name__ == "__main__":
    main()
