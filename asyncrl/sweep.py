"""`python -m asyncrl.sweep`."""

from asyncrl.cli.sweep import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
