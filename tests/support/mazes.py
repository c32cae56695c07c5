"""Small mazes, for the methods whose answer is known there."""

import numpy as np

STEPS = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])


class Maze:
    """From rows of text, in which # is a wall. A state is the number of a free cell."""

    def __init__(self, *rows):
        self.cells = np.argwhere(np.array([[char != "#" for char in row] for row in rows]))
        numbers = {tuple(cell): number for number, cell in enumerate(self.cells.tolist())}
        self.after = np.array(
            [[numbers.get(tuple(cell + step), state) for step in STEPS] for state, cell in enumerate(self.cells)]
        )

    def sample_walk(self, length, rng):
        """States [length + 1] and the random actions [length] between them."""
        actions, states = rng.integers(len(STEPS), size=length), [rng.integers(len(self.cells))]
        for action in actions:
            states.append(self.after[states[-1], action])
        return np.array(states), actions
