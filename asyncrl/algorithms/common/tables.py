"""Helpers for writing tables of defaults, and entries that actor-critics and Q learners share."""

from collections.abc import Mapping
from typing import Any

from asyncrl.algorithms.spec import DefaultsByFamily
from asyncrl.config.context import ENV_FAMILIES, IMAGE_FAMILIES, Settings

SOAP: Settings = {"optimizer": "soap", "adam_beta2": 0.99, "adam_eps": 1e-8}
SOAP_ON_ATARI: Settings = SOAP | {"lr_schedule": "linear_decay"}
DOOM_GUIDANCE: Settings = {
    "predict_info": ("surroundings",),
    "reward_info": ("travel", "aim"),
}
NATURE_CNN: Settings = {
    "encoder_conv_architecture": "convnet_atari",
    "encoder_conv_mlp_layers": (512,),
    "nonlinearity": "relu",
}


def table(
    common: Mapping[str, Any] = {},
    *,
    images: Mapping[str, Any] = {},
    vectors: Mapping[str, Any] = {},
    **families: Settings,
) -> DefaultsByFamily:
    """One flat dict for each env family. Later wins: `common`, `images` or `vectors`, the family's keyword."""
    assert families.keys() <= set(ENV_FAMILIES)
    return {
        family: {**common, **(images if family in IMAGE_FAMILIES else vectors), **families.get(family, {})}
        for family in ENV_FAMILIES
    }


def merge(*tables: DefaultsByFamily) -> DefaultsByFamily:
    """Later tables win."""
    return {family: {name: x for each in tables for name, x in each[family].items()} for family in ENV_FAMILIES}
