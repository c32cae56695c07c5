"""The tree search on games small enough to solve exactly."""

from dataclasses import astuple
from functools import cache

import numpy as np
import pytest

from beamzero.mcts.config import TreeConfig
from beamzero.mcts.halving import compute_visit_schedule
from beamzero.mcts.interface import EvaluatorOutput
from beamzero.mcts.simulate import run_search

both_algorithms = pytest.mark.parametrize("algorithm", ["gumbel", "puct"])


class SubsetGame:
    """Pick `picks` of `items`. The state is a bit mask, and every game has its own random payoffs."""

    def __init__(self, items, picks, batch, seed=0, prior_spread=0.0):
        rng = np.random.default_rng(seed)
        self.picks = picks
        self.taken = (np.arange(2**items)[:, None] >> np.arange(items)) & 1 == 1
        self.terminal = self.taken.sum(axis=1) == picks
        self.payoff = rng.uniform(-1, 1, (batch, 2**items))
        self.value = np.where(self.terminal, self.payoff, 0.0)
        self.logits = np.where(self.taken, -np.inf, prior_spread * rng.standard_normal(self.taken.shape))
        self.logits[self.terminal] = np.nan  # must be ignored
        self.roots = np.zeros((batch, 1), np.int64)
        self.calls = []

    def step(self, states, actions):
        assert not self.taken[states[:, 0], actions].any()
        assert not self.terminal[states[:, 0]].any()
        return states | (1 << actions[:, None])

    def __call__(self, states, games):
        masks = states[:, 0]
        self.calls.append(list(zip(games.tolist(), masks.tolist(), strict=True)))
        return EvaluatorOutput(self.logits[masks], self.value[games, masks], self.terminal[masks])

    def compute_exact_values(self):
        """Return the best reachable payoff [batch, states], by dynamic programming."""

        @cache
        def compute_best_payoff(mask):
            if self.taken[mask].sum() >= self.picks:
                return self.payoff[:, mask]
            return np.max(
                [compute_best_payoff(mask | 1 << int(item)) for item in np.flatnonzero(~self.taken[mask])], axis=0
            )

        return np.stack([compute_best_payoff(mask) for mask in range(len(self.taken))], axis=1)

    def run_search(self, config, roots=None, seed=0, **options):
        roots = self.roots if roots is None else roots
        return run_search(self, self, roots, config, np.random.default_rng(seed), **options)

    def play_games(self, config):
        states = self.roots
        for _ in range(self.picks):
            states = self.step(states, self.run_search(config, states).actions)
        return self.payoff[np.arange(len(states)), states[:, 0]]


def assert_results_equal(first, second):
    for left, right in zip(astuple(first), astuple(second), strict=True):
        np.testing.assert_array_equal(left, right)


@both_algorithms
def test_search_without_any_guidance_finds_the_optimum(algorithm):
    game = SubsetGame(items=6, picks=3, batch=20)
    # Each full set is the optimum of one game, by a margin: mean values cannot resolve near-ties.
    game.payoff *= 0.5
    game.payoff[np.arange(20), np.flatnonzero(game.terminal)] = 1.0
    game.value = np.where(game.terminal, game.payoff, 0.0)
    # Both are set to explore widely enough to meet every set.
    config = TreeConfig(algorithm, 1000, value_scale=0.01, gumbel_scale=0.0, c_puct=5.0, dirichlet_fraction=0.0)
    np.testing.assert_array_equal(game.play_games(config), game.compute_exact_values()[:, 0])


def test_gumbel_with_exact_values_plays_perfectly_in_one_simulation_per_move():
    game = SubsetGame(items=8, picks=4, batch=32)
    game.value = game.compute_exact_values()
    np.testing.assert_array_equal(game.play_games(TreeConfig(simulations=8, gumbel_scale=0.0)), game.value[:, 0])


@pytest.mark.parametrize("simulations", [1, 2, 5, 16])
def test_gumbel_target_is_no_worse_than_the_prior(simulations):
    game = SubsetGame(items=8, picks=1, batch=64, prior_spread=1.0)
    prior = np.exp(game.logits[0]) / np.exp(game.logits[0]).sum()
    payoffs = game.payoff[:, 1 << np.arange(8)]
    noise = np.random.default_rng(1).gumbel(size=payoffs.shape)
    result = game.run_search(TreeConfig(simulations=simulations), noise=noise)
    sampled = (game.logits[0] + noise).argmax(axis=1)
    assert (payoffs[np.arange(64), result.actions] >= payoffs[np.arange(64), sampled]).all()
    assert (result.policy * payoffs).sum(axis=1).mean() > (payoffs @ prior).mean()


def run_reference_puct(game, index, config):
    """Return one game's root visits from a dense, recursive PUCT."""
    seen = []

    def visit_node(nodes, path, mask):
        if path not in nodes or game.terminal[mask]:
            value = game.value[index, mask]
            seen.append(value)
        else:
            legal = np.flatnonzero(~game.taken[mask]).tolist()
            prior = np.exp(game.logits[mask, legal]) / np.exp(game.logits[mask, legal]).sum()
            below = [nodes.get((*path, action), []) for action in legal]
            q = np.array([np.mean(values or nodes[path]) for values in below])
            q = (q - min(seen)) / max(max(seen) - min(seen), 1e-8)
            bonus = config.c_puct * prior * np.sqrt(len(nodes[path])) / [1 + len(values) for values in below]
            action = legal[np.argmax(q + bonus)]
            value = visit_node(nodes, (*path, action), mask | 1 << action)
        nodes.setdefault(path, []).append(value)
        return value

    nodes = {}
    for _ in range(config.simulations + 1):
        visit_node(nodes, (), 0)
    return [len(nodes.get((action,), [])) for action in range(game.taken.shape[1])]


def test_puct_matches_a_plain_implementation():
    game = SubsetGame(items=7, picks=3, batch=6, prior_spread=1.0)
    game.value = game.payoff
    config = TreeConfig("puct", simulations=80, dirichlet_fraction=0.0)
    result = game.run_search(config)
    assert result.visits.tolist() == [run_reference_puct(game, index, config) for index in range(6)]
    np.testing.assert_allclose(result.policy, result.visits / 80, rtol=1e-6)


@both_algorithms
@pytest.mark.parametrize("seed", range(12))
def test_results_are_consistent_and_legal(algorithm, seed):
    rng = np.random.default_rng(seed)
    game = SubsetGame(items=7, picks=7, batch=10, seed=seed, prior_spread=[0.0, 1.0, 300.0][seed % 3])
    game.value = game.payoff
    roots = rng.integers(2**7 - 1, size=(10, 1))
    roots[0] = 2**7 - 2  # one legal action
    simulations = [1, 3, 16, 50][seed % 4]
    config = TreeConfig(algorithm, simulations, int(rng.integers(1, 12)), value_scale=[0.1, 100.0][seed % 2])

    result = game.run_search(config, roots)

    illegal = game.taken[roots[:, 0]]
    assert not result.visits[illegal].any() and not result.policy[illegal].any()
    assert (result.visits.sum(axis=1) == simulations).all()
    assert (result.visits[np.arange(10), result.actions] == result.visits.max(axis=1)).all()
    np.testing.assert_allclose(result.policy.sum(axis=1), 1.0, rtol=1e-5)
    total = game.value[np.arange(10), roots[:, 0]] + (result.visits * result.q).sum(axis=1)
    np.testing.assert_allclose(result.value, total / (simulations + 1), atol=1e-12)


@both_algorithms
def test_the_seed_decides_the_noise(algorithm):
    game, config = SubsetGame(items=8, picks=3, batch=8), TreeConfig(algorithm, considered=4)
    assert_results_equal(game.run_search(config, seed=1), game.run_search(config, seed=1))
    assert (game.run_search(config, seed=1).visits != game.run_search(config, seed=2).visits).any()


@both_algorithms
def test_games_in_a_batch_do_not_affect_each_other(algorithm):
    game = SubsetGame(items=6, picks=3, batch=4, prior_spread=1.0)
    config = TreeConfig(algorithm, 30, gumbel_scale=0.0, dirichlet_fraction=0.0)
    roots = np.array([[0], [3], [4], [48]])
    together = game.run_search(config, roots)
    for index, values in enumerate(game.value):
        game.value = values[None]
        alone = game.run_search(config, roots[[index]])
        for whole, part in zip(astuple(together), astuple(alone), strict=True):
            np.testing.assert_array_equal(whole[index], part[0])


@both_algorithms
def test_the_scale_of_the_payoff_does_not_matter(algorithm):
    game, config = SubsetGame(items=7, picks=3, batch=8, prior_spread=1.0), TreeConfig(algorithm, 40)
    game.value = game.payoff
    before = game.run_search(config)
    game.value = 250 * game.payoff - 1000
    np.testing.assert_array_equal(game.run_search(config).visits, before.visits)


@both_algorithms
def test_a_terminal_node_is_evaluated_once(algorithm):
    game = SubsetGame(items=4, picks=3, batch=2)
    result = game.run_search(TreeConfig(algorithm, 60), np.array([[0b0011], [0b0001]]))
    last_moves = [mask for call in game.calls[1:] for index, mask in call if index == 0]
    assert sorted(last_moves) == [0b0111, 0b1011]
    np.testing.assert_array_equal(result.q[0, 2:], game.payoff[0, [0b0111, 0b1011]])
    assert all(game.calls) and len(game.calls) <= 1 + 2 + 9  # the roots, then at most one call per node


@both_algorithms
def test_sampled_actions_are_searched_like_the_columns_that_they_stand_for(algorithm):
    game, config = SubsetGame(items=6, picks=3, batch=4, prior_spread=1.0), TreeConfig(algorithm, 30)
    config.gumbel_scale = config.dirichlet_fraction = 0.0
    game.value = game.payoff

    def evaluate_reversed(states, games):
        output = game(states, games)
        actions = np.tile(np.arange(6)[::-1], (len(states), 1))
        return EvaluatorOutput(output.logits[:, ::-1], output.value, output.terminal, actions)

    expected, actual = (
        game.run_search(config),
        run_search(game, evaluate_reversed, game.roots, config, np.random.default_rng()),
    )
    np.testing.assert_array_equal(actual.visits[:, ::-1], expected.visits)
    np.testing.assert_array_equal(actual.actions, expected.actions)
    for masks, parents in zip(actual.states[..., 0], actual.parents, strict=True):
        assert all(
            mask == 0 or int(mask ^ masks[parent]).bit_count() == 1 for mask, parent in zip(masks, parents, strict=True)
        )


def test_the_schedule_halves_the_field():
    assert compute_visit_schedule(8, 24) == (0,) * 8 + (1,) * 4 + (2,) * 4 + (3, 3, 4, 4, 5, 5, 6, 6)
    assert compute_visit_schedule(8, 3) == (0, 0, 0)
    assert compute_visit_schedule(1, 3) == (0, 1, 2)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("algorithm", "uct"),
        ("simulations", 0),
        ("simulations", 2.5),
        ("considered", 0),
        ("value_scale", -1.0),
        ("visit_offset", np.inf),
        ("gumbel_scale", np.nan),
        ("c_puct", -1.0),
        ("dirichlet_alpha", 0.0),
        ("dirichlet_fraction", 1.5),
    ],
)
def test_bad_settings_are_rejected_even_when_set_later(field, value):
    with pytest.raises(ValueError, match=field):
        TreeConfig(**{field: value})
    config = TreeConfig()
    setattr(config, field, value)
    with pytest.raises(ValueError, match=field):
        SubsetGame(4, 2, batch=1).run_search(config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"roots": np.array([[0], [3]])}, r"terminal state \(game 1\)"),
        ({"roots": np.zeros(2, int)}, "roots must"),
        ({"roots": np.zeros((2, 1))}, "roots must"),
        ({"noise": np.zeros((2, 5))}, "noise must"),
        ({"noise": np.full((2, 4), np.nan)}, "noise must"),
    ],
)
def test_bad_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        SubsetGame(4, 2, batch=2).run_search(TreeConfig(), **options)


@both_algorithms
@pytest.mark.parametrize("states", [[0], [1, 2, 4, 8]], ids=["root", "below"])
@pytest.mark.parametrize("fault", ["dead end", "nan logit", "infinite logit", "nan value"])
def test_unusable_evaluations_are_rejected(algorithm, states, fault):
    game = SubsetGame(4, 2, batch=1)
    if fault == "dead end":
        game.logits[states] = -np.inf
    elif fault == "nan value":
        game.value[:, states] = np.nan
    else:
        game.logits[states, 0] = np.nan if fault == "nan logit" else np.inf
    with pytest.raises(ValueError, match="needs a legal action"):
        game.run_search(TreeConfig(algorithm))


def test_an_evaluation_of_the_wrong_shape_is_rejected():
    game = SubsetGame(4, 2, batch=2)
    game.value = game.value[:, :, None]
    with pytest.raises(ValueError, match=r"value \(2, 1\)"):
        game.run_search(TreeConfig())
