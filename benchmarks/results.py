"""The table, the targets and the plot of one comparison with the peers."""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from asyncrl.system import machine

MIN_TRAINED_FRACTION = 0.95
_COLUMNS = {
    "fps": ("FPS", ",.0f"),
    "memory_gib": ("memory, GiB", ".2f"),
    "first_update_sec": ("first update, s", ".1f"),
}

Measures = dict[str, float]


class Target(NamedTuple):
    """The ratio of `ours` to the best of `against`: at least `bound` for FPS, and at most that for the rest."""

    against: tuple[str, ...]
    bound: float
    measure: str = "fps"
    ours: str = "asyncrl"


def report(results: dict[str, list[Measures]], targets: list[Target], stem: Path) -> bool:
    def median(name: str, measure: str) -> float:
        return statistics.median(run[measure] for run in results[name])

    def cell(name: str, measure: str) -> str:
        values, style = [run[measure] for run in results[name]], _COLUMNS[measure][1]
        return f"{median(name, measure):{style}} ({min(values):{style}} to {max(values):{style}})"

    first, hardware = next(iter(results)), machine.describe_hardware()
    lines = [
        json.dumps(hardware),
        "",
        f"| | {' | '.join(title for title, _ in _COLUMNS.values())} | {first}'s FPS over it |",
    ]
    lines.append("|---" * (len(_COLUMNS) + 2) + "|")
    for name in results:
        ratio = median(first, "fps") / median(name, "fps")
        lines.append(f"| {name} | {' | '.join(cell(name, measure) for measure in _COLUMNS)} | {ratio:.2f} |")
    fraction = min(run.get("trained_fraction", 1) for runs in results.values() for run in runs)
    lines += ["", f"asyncrl did at least {fraction:.1%} of the training that its collected steps called for."]
    met = fraction >= MIN_TRAINED_FRACTION
    for against, bound, measure, ours in targets:
        best = (max if measure == "fps" else min)(against, key=lambda name: median(name, measure))
        ratio = median(ours, measure) / median(best, measure)
        met &= (hit := ratio >= bound if measure == "fps" else ratio <= bound)
        lines.append(
            f"{_COLUMNS[measure][0]}, {ours} over {best}: {ratio:.2f}, for {bound}{'' if hit else ': MISSED'}."
        )
    print(text := "\n".join(lines))
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text(text + "\n")

    axes = (figure := Figure((7, 1.2 + 0.35 * len(results)), layout="constrained")).subplots()
    bars = axes.barh(list(results), [median(name, "fps") for name in results], color="lightgrey")
    for bar, (name, runs) in zip(bars, results.items(), strict=True):
        bar.set_color("tab:blue" if name.startswith("asyncrl") else "lightgrey")
        axes.plot([run["fps"] for run in runs], [name] * len(runs), "k.")
    axes.invert_yaxis()
    axes.set(
        title=f"{stem.name} on {hardware['cores']} cores of {hardware['cpu']}", xlabel="FPS: the median and each round"
    )
    figure.savefig(stem.with_suffix(".png"))
    return met
