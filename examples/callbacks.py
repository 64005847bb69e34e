"""Callbacks: a metric of your own, a curriculum, and stopping early.

python examples/callbacks.py
"""

import asyncrl

LENGTHS = (1.0, 0.75, 0.5)  # a shorter pole falls faster


class ShorterPoles(asyncrl.Callback):
    level = episodes_before = 0

    def on_start(self, run):
        run.set_envs(length=LENGTHS[0])

    def on_metrics(self, run, metrics):
        # The score is of the last 100 episodes, so wait until they are all from this level.
        if metrics["episodes"] >= self.episodes_before + 100 and metrics["score_mean"] > 60:
            self.level, self.episodes_before = self.level + 1, metrics["episodes"]
            if self.level < len(LENGTHS):
                run.set_envs(length=LENGTHS[self.level])
            else:
                run.stop()
        return {"levels_passed": min(self.level, len(LENGTHS))}


if __name__ == "__main__":
    summary = asyncrl.run(env="CartPole-v1", seed=0, callbacks=[ShorterPoles()]).summary
    print(f"It passed {summary['custom/levels_passed']:.0f} levels in {summary['steps']:,} steps.")
