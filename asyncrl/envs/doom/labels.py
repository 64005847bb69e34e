"""What a frame of a battle map shows, according to the engine. An encoder that learns to predict this sees sooner."""

import numpy as np
import vizdoom

SIZE, WIDTH, IMP = 16, 160, "DoomImp"
_COLUMNS = {IMP: (0, 8), "Clip": (8, 3)}
"""For each kind of thing, its first label and the number of columns that the screen is cut into."""
_DEPTH_LABELS = slice(11, SIZE)
_DEPTH_PIXELS = 40, slice(16, None, 32)  # above the horizon, and so above the weapon and what lies on the floor


def surroundings(state: vizdoom.GameState) -> np.ndarray:
    """Whether each of 8 columns shows an imp, whether each of 3 shows ammunition, and the log depth in 5 directions.

    A thing behind a wall does not count. One behind the weapon or another thing does.
    """
    assert state.labels is not None and state.depth_buffer is not None
    labels = np.zeros(SIZE, np.float32)
    for thing in state.labels:
        if place := _COLUMNS.get(thing.object_name):
            first, columns = place
            left, right = thing.x, thing.x + thing.width - 1
            labels[first + left * columns // WIDTH : first + right * columns // WIDTH + 1] = 1
    labels[_DEPTH_LABELS] = np.log1p(state.depth_buffer[_DEPTH_PIXELS], dtype=np.float32)
    return labels
