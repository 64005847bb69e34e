"""Stable-Baselines3's default PPO on `my_env.make`, from the working directory. It says when its first update ends."""

import runpy

from stable_baselines3 import PPO

if __name__ == "__main__":
    model = PPO("MlpPolicy", runpy.run_path("my_env.py")["make"](), device="cpu")

    def announce(*_):
        print("First update done.", flush=True)
        hook.remove()

    hook = model.policy.optimizer.register_step_post_hook(announce)
    model.learn(10**9)
