"""An error about convergence names the weight that causes it."""

from dataclasses import replace

import pytest
from small import COARSE, load_small_inputs, make_plan_config, plan_at_angles

from beamzero.fmo.solvers.problem import NotConverged

pytestmark = pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")


def read_error(inputs, **options):
    with pytest.raises(NotConverged) as raised:
        _ = plan_at_angles(inputs, make_plan_config(**options), [0, 120]).objective
    return str(raised.value)


@pytest.mark.parametrize(
    ("source", "protocol", "organ"), [("synthetic:7", "prostate", "Rectum"), ("synthetic:lung:1", "lung", "Heart")]
)
def test_the_error_names_only_the_extreme_weight(source, protocol, organ):
    message = read_error(load_small_inputs(source, protocol=protocol), weights={organ: 1e40})
    assert f"the weight of {organ} is 1e+40" in message and message.count("the weight of") == 1


def test_the_error_blames_no_ordinary_weight():
    message = read_error(load_small_inputs(), fmo=replace(COARSE, max_iterations=2))
    assert "fmo.max_iterations" in message and "weight" not in message
