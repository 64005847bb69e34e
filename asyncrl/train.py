"""`python -m asyncrl.train`."""

from asyncrl.cli.train import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
