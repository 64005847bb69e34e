"""`python -m asyncrl.export`."""

from asyncrl.cli.export import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
