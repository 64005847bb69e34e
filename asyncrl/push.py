"""`python -m asyncrl.push`."""

from asyncrl.cli.push import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
