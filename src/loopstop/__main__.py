"""The `loopstop` program, which is also `python -m loopstop`."""

import sys


def main() -> None:
    # Claude Code runs this at each redraw, and loading the command line would double the time that it takes.
    if sys.argv[1:] == ["status", "--line"]:
        from loopstop import defaults, status_line

        status_line.show(defaults.default_config())
    else:
        from loopstop import cli

        cli.main(prog_name="loopstop")


if __name__ == "__main__":
    main()
