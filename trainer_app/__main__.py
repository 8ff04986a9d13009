"""The command line's entry."""

import sys

from trainer_app.errors import NOT_ON_WINDOWS


def run(arguments: list[str]) -> int:
    """Runs a command line, and returns its exit status."""
    if sys.platform == "win32":
        print(f"error: {NOT_ON_WINDOWS}", file=sys.stderr)
        return 2
    from trainer_app.commands import command_line  # late, since it needs POSIX

    return command_line.run(arguments)


def main() -> None:
    """Runs this process's command line, and exits."""
    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
