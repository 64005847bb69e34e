"""Start from another run's weights: learn CartPole, and then go on under another rule for rewards.

python examples/warm_start.py
"""

import asyncrl

if __name__ == "__main__":
    first = asyncrl.run(
        env="CartPole-v1", seed=0, encoder_mlp_layers=[32, 32], train_for_steps=40_000, serial_mode=True
    )
    # The network's settings come along with its weights.
    rule = {"sutton_barto_reward": True}
    brief = {"num_envs": 8, "train_for_steps": 8_000}  # each env has time to finish an episode of 500 steps
    second = asyncrl.run(env="CartPole-v1", seed=0, env_kwargs=rule, init_from=first.run_dir, serial_mode=True, **brief)
    print(f"Its first episodes under the new rule last {second.summary['length_mean']:.0f} steps.")
