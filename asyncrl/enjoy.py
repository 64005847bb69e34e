"""`python -m asyncrl.enjoy`."""

from asyncrl.cli.enjoy import COMMAND

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
