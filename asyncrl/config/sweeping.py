"""The settings of the commands that work on many runs."""

from dataclasses import dataclass

from asyncrl.config.fields import setting


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """Sweeping"""

    dry_run: bool = setting(False, "Check and list the trials, and start none.")
    parallel: int | None = setting(None, "Trials at a time. By default one for each GPU, or else each core.", low=1)
    cores_per_trial: int | None = setting(None, "By default an equal share of this machine's, or 2 on Ray.", low=1)
    executor: str = setting("local", "Run the trials on this machine, or on a Ray cluster.", choices=("local", "ray"))


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    """Reporting"""

    out: str = setting("report.html", "A page (.html), the curves (.png) or the table of final scores (.csv).")
    curves: bool = setting(False, "For a .csv: the curves' points, in place of the final scores.")
