"""Play an exported policy in ONNX Runtime. This needs neither asyncrl nor torch.

asyncrl train --env CartPole-v1 --experiment pole --train_for_steps 100K
asyncrl export train_dir/pole --out pole.onnx
python examples/play_onnx.py pole.onnx
"""

import sys

import gymnasium
import numpy as np
import onnxruntime

if __name__ == "__main__":
    session = onnxruntime.InferenceSession(sys.argv[1])
    shapes, names = {x.name: x.shape for x in session.get_inputs()}, [x.name for x in session.get_outputs()]
    env = gymnasium.make(session.get_modelmeta().custom_metadata_map["env"])
    (obs, _), reward, score, over = env.reset(seed=0), 0.0, 0.0, False
    state = np.zeros((1, shapes["state"][1]), np.float32) if "state" in shapes else None  # zeros start an episode
    while not over:
        offered = {"obs": np.float32([obs]), "state": state, "reward": np.float32([reward])}
        outputs = dict(zip(names, session.run(None, {name: offered[name] for name in shapes}), strict=True))
        obs, reward, terminated, truncated, _ = env.step(outputs["action"][0])
        state, score, over = outputs.get("next_state"), score + reward, terminated or truncated
    print(f"It scores {score:.0f}.")
