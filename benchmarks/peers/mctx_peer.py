"""Runs mctx, the reference for the Gumbel search. Needs an interpreter with mctx; imports no beamzero.

python mctx_peer.py record tests/data/mctx_gumbel.npz    # games, noise and mctx's outputs
python mctx_peer.py time --simulations 32 128            # prints JSON
"""

import argparse
import json
import os
import time
from importlib.metadata import version

# Before JAX starts its thread pools.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"

import jax
import jax.numpy as jnp
import mctx
import numpy as np

STATES = 48
ROOTS = 24
# name: (actions, fraction of illegal moves, fraction of terminal states, settings that differ from DEFAULTS)
CASES = {
    "defaults": (20, 0.2, 0.2, {}),
    "wide": (180, 0.05, 0.1, {"simulations": 32, "considered": 16}),
    "long": (12, 0.2, 0.1, {"simulations": 128}),
    "all_legal": (4, 0.0, 0.0, {"simulations": 40}),
    "few_legal": (8, 0.7, 0.3, {"simulations": 24}),
    "odd_halving": (16, 0.1, 0.2, {"simulations": 37, "considered": 11}),
    "short": (16, 0.1, 0.2, {"simulations": 5}),
    "one_simulation": (8, 0.2, 0.2, {"simulations": 1}),
    "one_candidate": (8, 0.2, 0.2, {"considered": 1}),
    "noiseless": (12, 0.2, 0.2, {"simulations": 32, "gumbel_scale": 0.0}),
    "rescaled": (12, 0.2, 0.2, {"simulations": 32, "value_scale": 1.0, "visit_offset": 20.0, "gumbel_scale": 0.5}),
}
DEFAULTS = {"simulations": 16, "considered": 8, "value_scale": 0.1, "visit_offset": 50.0, "gumbel_scale": 1.0}


def draw_game(rng: np.random.Generator, actions: int, p_illegal: float, p_terminal: float) -> dict[str, np.ndarray]:
    """Return the tables of a random game with `actions` actions, whose first `ROOTS` states are not terminal."""
    logits = (1.5 * rng.standard_normal((STATES, actions))).astype(np.float32)
    forbidden = rng.random((STATES, actions)) < p_illegal
    forbidden[np.arange(STATES), rng.integers(actions, size=STATES)] = False
    logits[forbidden] = -np.inf
    terminal = rng.random(STATES) < p_terminal * STATES / (STATES - ROOTS)
    terminal[:ROOTS] = False
    # No move returns to its own state: equal values would leave float32 rounding to decide mctx's ranking.
    successor = (np.arange(STATES)[:, None] + rng.integers(1, STATES, size=(STATES, actions))) % STATES
    value = rng.uniform(-1, 1, STATES).astype(np.float32)
    return {"successor": successor.astype(np.uint8), "logits": logits, "value": value, "terminal": terminal}


def run_search(game: dict[str, np.ndarray], settings: dict, seed: int) -> dict[str, np.ndarray]:
    """Search `game` from its first `ROOTS` states. mctx has no terminal nodes, so terminal states are absorbing."""
    ended = game["terminal"][:, None]
    successor = jnp.asarray(np.where(ended, np.arange(STATES)[:, None], game["successor"]), jnp.int32)
    logits, value = jnp.asarray(game["logits"]), jnp.asarray(game["value"])

    def apply_action(_params, _key, action, state):
        state = successor[state, action]
        zeros = jnp.zeros(len(state))
        step = mctx.RecurrentFnOutput(reward=zeros, discount=zeros + 1, prior_logits=logits[state], value=value[state])
        return step, state

    def transform_q(tree, node):
        return mctx.qtransform_completed_by_mix_value(
            tree, node, value_scale=settings["value_scale"], maxvisit_init=settings["visit_offset"]
        )

    output = mctx.gumbel_muzero_policy(
        None,
        jax.random.key(seed),
        mctx.RootFnOutput(prior_logits=logits[:ROOTS], value=value[:ROOTS], embedding=jnp.arange(ROOTS)),
        apply_action,
        settings["simulations"],
        invalid_actions=jnp.isinf(logits[:ROOTS]),
        qtransform=transform_q,
        max_num_considered_actions=settings["considered"],
        gumbel_scale=settings["gumbel_scale"],
    )
    summary = output.search_tree.summary()
    return {
        "noise": np.asarray(output.search_tree.extra_data.root_gumbel) / (settings["gumbel_scale"] or 1.0),
        "actions": np.asarray(output.action),
        "policy": np.asarray(output.action_weights),
        "visits": np.asarray(summary.visit_counts, np.int16),
        "q": np.asarray(summary.qvalues),
        "root_value": np.asarray(summary.value),
    }


def record_outputs(arguments: argparse.Namespace) -> None:
    """Save the game, the settings and mctx's outputs for each of `CASES` to the file `arguments.out`."""
    arrays = {}
    for seed, (name, (actions, p_illegal, p_terminal, overrides)) in enumerate(CASES.items(), arguments.seed):
        game = draw_game(np.random.default_rng(seed), actions, p_illegal, p_terminal)
        settings = DEFAULTS | overrides
        fields = game | run_search(game, settings, seed) | {"settings": np.array(json.dumps(settings))}
        arrays |= {f"{name}.{field}": array for field, array in fields.items()}
    np.savez_compressed(arguments.out, **arrays)


def measure_search(arguments: argparse.Namespace, simulations: int) -> float:
    """Return the minimum seconds of a compiled search of `simulations` simulations, whose evaluator returns zeros."""
    logits, zeros = jnp.zeros((arguments.batch, arguments.actions)), jnp.zeros(arguments.batch)

    def apply_action(_params, _key, _action, state):
        step = mctx.RecurrentFnOutput(reward=zeros, discount=zeros + 1, prior_logits=logits, value=zeros)
        return step, state + 1

    @jax.jit
    def run_policy(key, root):
        output = mctx.gumbel_muzero_policy(
            None, key, root, apply_action, simulations, max_num_considered_actions=arguments.considered
        )
        return output.action, output.action_weights

    states = jnp.zeros((arguments.batch, 1), jnp.int32)
    inputs = jax.random.key(0), mctx.RootFnOutput(prior_logits=logits, value=zeros, embedding=states)
    jax.block_until_ready(run_policy(*inputs))
    seconds = []
    for _ in range(arguments.repeats):
        start = time.perf_counter()
        jax.block_until_ready(run_policy(*inputs))
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def report_times(arguments: argparse.Namespace) -> None:
    """Print mctx's version and the search time for each of `arguments.simulations` as JSON."""
    seconds = {count: measure_search(arguments, count) for count in arguments.simulations}
    print(json.dumps({"version": version("mctx"), "seconds": seconds}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    recorder = commands.add_parser("record", help="store mctx's outputs on seeded table-driven games")
    recorder.add_argument("out")
    recorder.add_argument("--seed", type=int, default=0)
    recorder.set_defaults(run=record_outputs)
    timer = commands.add_parser("time", help="print the best time of a search with a constant evaluator")
    timer.add_argument("--simulations", type=int, nargs="+", default=[32, 128])
    for name, default in {"batch": 64, "actions": 180, "considered": 16, "repeats": 5}.items():
        timer.add_argument(f"--{name}", type=int, default=default)
    timer.set_defaults(run=report_times)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
