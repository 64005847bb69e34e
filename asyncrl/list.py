"""`python -m asyncrl.list`."""

from asyncrl.cli.list import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
