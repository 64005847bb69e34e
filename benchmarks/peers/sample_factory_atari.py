"""Sample Factory's Atari trainer, with the games registered in it and in its workers."""

import sys

import ale_py  # noqa: F401
from sf_examples.atari.train_atari import main

if __name__ == "__main__":
    sys.exit(main())
