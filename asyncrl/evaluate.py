"""`python -m asyncrl.evaluate`."""

from asyncrl.cli.evaluate import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
