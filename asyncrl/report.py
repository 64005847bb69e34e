"""`python -m asyncrl.report`."""

from asyncrl.cli.report import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
