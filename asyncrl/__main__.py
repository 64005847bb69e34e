"""`asyncrl NAME`, which is the same as `python -m asyncrl.NAME`."""

import importlib
import sys

import asyncrl
from asyncrl.core.errors import nearest

_COMMANDS = {
    "train": "Train an agent",
    "enjoy": "Watch a policy play, or record it",
    "evaluate": "Score a policy",
    "bench": "Measure frames per second and find the bottleneck",
    "sweep": "Run a grid of settings and seeds, or search for the best",
    "report": "Draw learning curves and tabulate scores",
    "export": "Write a policy as ONNX",
    "push": "Share a policy on the Hugging Face Hub",
    "list": "Show the algorithms, tasks and presets",
}


def main() -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in _COMMANDS:
        return importlib.import_module(f"asyncrl.cli.{name}").COMMAND.main(arguments)
    if name == "--version":
        print(f"asyncrl {asyncrl.__version__}")
    elif name in ("--help", "-h"):
        print("usage: asyncrl COMMAND [flags]\n")
        print("\n".join(f"  {command:10}{about}" for command, about in _COMMANDS.items()))
        print("\n`asyncrl COMMAND --help` lists a command's flags.")
    else:
        hint = nearest(name, _COMMANDS) or f" Choose from {', '.join(_COMMANDS)}."
        print(f"asyncrl: {name!r} is not a command.{hint}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
