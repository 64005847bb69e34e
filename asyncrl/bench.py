"""`python -m asyncrl.bench`."""

from asyncrl.cli.bench import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
