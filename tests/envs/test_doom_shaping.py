"""The reward for holding a weapon in a Doom match."""

import numpy as np
import pytest

from asyncrl.envs.doom.shaping import MATCH_VARIABLES, PlayerState, match_shaping


@pytest.mark.parametrize("duel", [False, True])
@pytest.mark.parametrize(("weapon", "ammo", "paid"), [(2, 10, 0.002), (3, 10, 0.002), (7, 10, 0.002), (2, 0, 0)])
def test_any_loaded_weapon_pays_the_same_from_its_fifth_step(duel, weapon, ammo, paid):
    values = {"HEALTH": 100, "SELECTED_WEAPON": weapon, "SELECTED_WEAPON_AMMO": ammo}
    variables = np.array([values.get(name, 0) for name in MATCH_VARIABLES], float)
    player = PlayerState(variables)
    assert [player.reward(variables, match_shaping(duel)) for _ in range(6)] == [0, 0, 0, 0, paid, paid]
