"""The Gumbel search against mctx's, with a constant evaluator so that only the tree is timed."""

import json
import subprocess
import timeit
from pathlib import Path

import numpy as np

from beamzero.benchmarks.timing import use_one_core
from beamzero.mcts.config import TreeConfig
from beamzero.mcts.interface import EvaluatorOutput
from beamzero.mcts.simulate import run_search

SIMULATIONS = (32, 128)
BATCH = 64
ACTIONS = 180
CONSIDERED = 16
REPEATS = 7
PEER_SCRIPT = Path(__file__).parents[1] / "peers" / "mctx_peer.py"


class _EndlessGame:
    """The state counts the moves made; every move is legal and every value zero."""

    def __init__(self) -> None:
        self._answer = EvaluatorOutput(np.zeros((BATCH, ACTIONS), np.float32), np.zeros(BATCH), np.zeros(BATCH, bool))

    def step(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return states + 1

    def __call__(self, states: np.ndarray, games: np.ndarray) -> EvaluatorOutput:
        return self._answer


def measure(peer_python: Path | None) -> list[dict]:
    """Return one row per simulation count: the best time of a whole batch's search, after compilation.

    `peer_python` is an interpreter that has mctx; without it `baseline_s` is None.
    """
    with use_one_core():
        ours = {count: _time_search(count) for count in SIMULATIONS}
        peer = _time_peer(peer_python) if peer_python is not None else None
    return [
        {
            "name": "mcts",
            "case": f"{count} simulations",
            "ours_s": ours[count],
            "baseline": f"mctx {peer['version'] if peer else '0.0.71'}",
            "baseline_s": peer["seconds"][str(count)] if peer else None,
        }
        for count in SIMULATIONS
    ]


def _time_search(simulations: int) -> float:
    game, roots, rng = _EndlessGame(), np.zeros((BATCH, 1), np.int32), np.random.default_rng(0)
    config = TreeConfig(simulations=simulations, considered=CONSIDERED)
    seconds = timeit.repeat(lambda: run_search(game, game, roots, config, rng), number=1, repeat=REPEATS + 1)
    return min(seconds[1:])  # the first run compiles


def _time_peer(python: Path) -> dict:
    command = [str(python), str(PEER_SCRIPT), "time", "--simulations", *map(str, SIMULATIONS)]
    command += [f"--batch={BATCH}", f"--actions={ACTIONS}", f"--considered={CONSIDERED}", f"--repeats={REPEATS}"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode != 0:
        raise RuntimeError(f"timing mctx with {python} failed:\n{finished.stderr[-2000:]}")
    return json.loads(finished.stdout.splitlines()[-1])
