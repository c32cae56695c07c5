import numpy as np

from beamzero.fmo.objectives.layers import LimitLayers


def test_layers_preserve_every_limit_and_their_order():
    rng = np.random.default_rng(0)
    layers, dose_gy, expected = LimitLayers(50), rng.uniform(0, 70, 50), np.zeros(50)
    for side in rng.integers(0, 2, 40):
        rows, limit_gy, weight = rng.choice(50, 10, replace=False), rng.uniform(0, 70, 10), rng.random(10)
        layers.add_limit(rows, side, limit_gy, weight)
        expected[rows] += weight * np.maximum((2 * side - 1) * (dose_gy[rows] - limit_gy), 0) ** 2
    lower_gy, upper_gy, under, over = layers.values
    actual = under * np.maximum(lower_gy - dose_gy, 0) ** 2 + over * np.maximum(dose_gy - upper_gy, 0) ** 2
    assert np.allclose(actual.sum(axis=0), expected, rtol=1e-4) and (lower_gy <= upper_gy).all()


def test_a_chain_of_overlapping_limits_needs_two_layers():
    layers = LimitLayers(100)
    for start in np.random.default_rng(0).permutation(99):
        layers.add_limit(slice(start, start + 2), 1, 10.0, np.ones(2))
    assert layers.values.shape[1] == 2
