"""The Doom scenarios and matches, as data. They follow Sample Factory 2 (Petrenko et al. 2020)."""

from dataclasses import dataclass
from typing import Literal

TICS_PER_SECOND, MATCH_FRAME_SKIP = 35, 2

Head = tuple[tuple[str, float] | None, ...]
"""One action head: for each choice, the button it presses and how hard, or None to press nothing."""


def _buttons(*names: str) -> Head:
    return (None, *((name, 1.0) for name in names))


_MOVE = ("MOVE_FORWARD", "MOVE_BACKWARD")
_STRAFE = ("MOVE_RIGHT", "MOVE_LEFT")
_TURN = ("TURN_LEFT", "TURN_RIGHT")
_ATTACK = _buttons("ATTACK")
_AIM: Head = tuple(("TURN_LEFT_RIGHT_DELTA", float(degrees)) for degrees in range(-10, 11, 2))


@dataclass(frozen=True)
class DoomScenario:
    description: str
    wad: str
    heads: tuple[Head, ...]
    skill: int = 3
    limit_tics: int | None = 2100
    start_tic: int = 1
    living_reward: float = 0.0
    death_penalty: float = 0.0
    reward_scale: float = 1.0
    shaping: Literal["battle", "health"] | None = None
    battle_map: bool = False
    """The map comes from envpool-assets, has a crosshair and is scored in kills."""
    crosshair: bool = False
    measurements: bool = False
    guided: bool = False
    """Whether the entries of `guidance.py` describe what matters on this map."""
    hud: bool = True
    weapon: bool = True


def _battle(description: str, wad: str) -> DoomScenario:
    heads = (_buttons(*_MOVE), _buttons(*_STRAFE), _ATTACK, _buttons("SPEED"), _AIM)
    return DoomScenario(
        description, wad, heads, skill=2, shaping="battle", battle_map=True, measurements=True, guided=True
    )


def _health_gathering(description: str, wad: str) -> DoomScenario:
    heads = (_buttons(*_TURN, *_MOVE),)
    return DoomScenario(description, wad, heads, living_reward=0.01, shaping="health", hud=False, weapon=False)


DOOM_SCENARIOS = {
    "doom_battle": _battle("Kill monsters in a maze, picking up health and ammo", "D3_battle.wad"),
    "doom_battle2": _battle("The same in a larger, harder maze", "D4_battle2.wad"),
    "doom_benchmark": DoomScenario(
        "The battle map with one action head and pixels only",
        "D3_battle.wad",
        (_buttons(*_MOVE, *_STRAFE, "TURN_RIGHT", "TURN_LEFT", "ATTACK", "SPEED"),),
        skill=2,
        battle_map=True,
    ),
    "doom_basic": DoomScenario(
        "Line up with one monster and shoot it",
        "basic.wad",
        (_buttons("MOVE_LEFT", "MOVE_RIGHT", "ATTACK"),),
        skill=5,
        limit_tics=300,
        start_tic=14,
        living_reward=-1.0,
        reward_scale=0.01,
    ),
    "doom_deadly_corridor": DoomScenario(
        "Reach the armour at the end of a guarded corridor",
        "deadly_corridor.wad",
        (_buttons(*_TURN), _buttons(*_MOVE), _buttons("MOVE_LEFT", "MOVE_RIGHT"), _ATTACK),
        skill=5,
        death_penalty=100.0,
        reward_scale=0.01,
    ),
    "doom_defend_the_center": DoomScenario(
        "Turn and shoot monsters that come from all sides",
        "defend_the_center.wad",
        (_buttons(*_TURN), _ATTACK),
        start_tic=10,
        death_penalty=1.0,
    ),
    "doom_defend_the_line": DoomScenario(
        "Turn and shoot monsters that come from the front",
        "defend_the_line.wad",
        (_buttons(*_TURN), _ATTACK),
        limit_tics=None,
        start_tic=10,
        death_penalty=1.0,
    ),
    "doom_my_way_home": DoomScenario(
        "Find the armour in a maze of rooms",
        "my_way_home.wad",
        (_buttons(*_TURN), _buttons(*_MOVE)),
        skill=5,
        start_tic=10,
        living_reward=-0.0001,
        hud=False,
    ),
    "doom_health_gathering": _health_gathering("Collect medkits to survive an acid floor", "health_gathering.wad"),
    "doom_health_gathering_supreme": _health_gathering(
        "The same in a maze, with poison", "health_gathering_supreme.wad"
    ),
}


@dataclass(frozen=True)
class DoomMatch:
    scenario: DoomScenario
    players: int
    bots: int
    respawn_sec: int


def _match(description: str, players: int, bots: int) -> DoomMatch:
    duel = players + bots == 2
    weapons = _buttons(*(f"SELECT_WEAPON{slot}" for slot in range(1, 8)))
    aim: Head = tuple(("TURN_LEFT_RIGHT_DELTA", 1.25 * step) for step in range(-10, 11))
    use = [_buttons("USE")] if duel else []
    heads = _buttons(*_MOVE), _buttons(*_STRAFE), weapons, _ATTACK, _buttons("SPEED"), *use, aim
    scenario = DoomScenario(description, "multi_deathmatch.wad", heads, crosshair=True)
    return DoomMatch(scenario, players, bots, respawn_sec=2 if duel else 0)


DOOM_MATCHES = {
    "doom_deathmatch_bots": _match("Four minutes against seven bots, scored in frags", 1, 7),
    "doom_duel_bots": _match("Four minutes against one bot", 1, 1),
    "doom_duel": _match("Four minutes between two agents", 2, 0),
}
