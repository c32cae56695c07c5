import pytest

from beamzero.benchmarks.search_fidelity import compute_objective_ratios


def test_search_j_agrees_with_full_j_where_a_hard_limit_overlaps_the_target():
    """A geometric sample puts this liver's search J a third too low, and coarse rows then a third too high."""
    assert compute_objective_ratios("synthetic:liver:2000030") == pytest.approx([1, 1], abs=0.1)
