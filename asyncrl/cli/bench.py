"""The `bench` command."""

import logging
import shlex
from dataclasses import dataclass
from functools import partial
from typing import Any

from asyncrl.cli.command import Command
from asyncrl.cli.flags import take_flags
from asyncrl.cli.output import OutputFlags, output
from asyncrl.config.fields import setting
from asyncrl.config.settings import SECTIONS, FileFlag
from asyncrl.core import log


@dataclass(frozen=True)
class _BenchFlags:
    """Measuring"""

    seconds: float = setting(10.0, "How long each of the four measurements runs, after its warm-up.", low=0.1)
    tune: bool = setting(False, "Search worker, env and placement settings, and print the fastest command.")
    tune_seconds: float = setting(100.0, "After this long, the search starts no further trial.", low=1)


def _bench(flags: dict[str, Any]) -> None:
    from asyncrl.api.training import gather_settings
    from asyncrl.runner.executors.forking import importing_torch

    with output(flags, _describe) as show:
        options = take_flags(flags, _BenchFlags)
        typed = dict(flags)
        given = gather_settings(flags.pop("config", None), flags)
        with importing_torch(), log.routed_to(partial(log.to_stderr, minimum=logging.INFO)):
            from asyncrl.experiments.bench.bottleneck import bench
            from asyncrl.experiments.bench.tuning import tune

            result = tune(given, options.tune_seconds) if options.tune else bench(given, options.seconds)
        if options.tune:
            arguments = (f"--{name}={value}" for name, value in (typed | result["settings"]).items())
            result["command"] = shlex.join(["asyncrl", "train", *arguments])
        show(result)


def _describe(r: dict[str, Any]) -> str:
    if "command" in r:
        gain = f"{r['train_fps'] / r['untuned_fps']:.2f} times the FPS" if r["settings"] else "no change helped"
        return f"The fastest of {len(r['trials'])} trials, at {r['train_fps']:,.0f} FPS ({gain}):\n  {r['command']}"
    costs = ", ".join(f"{stage} {micros:,.1f}" for stage, micros in r["microseconds_per_step"].items())
    return (
        f"{r['env']}: {r['num_envs']} envs, {r['num_workers']} workers, {r['inference']} inference, "
        f"{r['device']} in {r['precision']}, {r['cores']} cores\n"
        f"  envs alone   {r['env_fps']:>12,.0f} FPS\n"
        f"  sampling     {r['sample_fps']:>12,.0f} FPS\n"
        f"  training     {r['train_fps']:>12,.0f} FPS  ({r['train_fps'] / r['ceiling_fps']:.0%} of the ceiling)\n"
        f"  ceiling      {r['ceiling_fps']:>12,.0f} FPS  (microseconds a step: {costs})\n"
        f"Bottleneck: {r['bottleneck']}. {r['advice']}"
    )


COMMAND = Command(
    "bench",
    "Measure the frames per second of the envs alone, of sampling and of full training, and name the bottleneck. "
    "It takes train's flags, and keeps no files.",
    (_BenchFlags, OutputFlags, FileFlag, *SECTIONS),
    _bench,
)
