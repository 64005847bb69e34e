"""The tuned settings that the actor-critics and the Q learners have in common."""

from asyncrl.config.context import Settings

PIXELS: Settings = {"policy_init_gain": 2**0.5, "pixel_mean": 64.0, "pixel_scale": 48.0, "rnn_size": 256}
SOAP: Settings = {"optimizer": "soap", "adam_beta2": 0.99, "adam_eps": 1e-8}
ATARI_LEARNING: Settings = SOAP | {"motion_gain": 6.0, "lr_schedule": "linear_decay"}
