"""Custom selectors and penalties."""

import pickle

import pytest
from small import COARSE, load_small_inputs, make_plan_config, plan_at_angles, plan_by_method

import beamzero
from beamzero.cases.protocols.protocol import REGISTERED_PENALTIES, Protocol
from beamzero.cases.protocols.protocol_file import load_protocol
from beamzero.evaluation.cohort import evaluate
from beamzero.evaluation.config import EvaluateConfig
from beamzero.evaluation.cores import SynchronousExecutor
from beamzero.runtime.executors import open_executor

pytestmark = pytest.mark.usefixtures("registries")


def build_protocol(rectum_penalty_type):
    protocol = beamzero.read_protocol("prostate")
    protocol["structures"]["Rectum"]["penalties"][0]["type"] = rectum_penalty_type
    return protocol


def register_overdose(factor):
    beamzero.register_penalty("mine", lambda dose, share, limit: factor / 2 * (dose - limit).relu() ** 2 @ share)


def compute_objective(protocol):
    return plan_at_angles(
        load_small_inputs(protocol=protocol), make_plan_config(protocol=protocol), [0, 120, 240]
    ).objective


def test_custom_code_reaches_other_processes_and_is_never_served_from_the_cache(tmp_path):
    def evaluate_method(executor, protocol, method):
        config = EvaluateConfig(protocol, beams=3, candidates=12, fmo=COARSE, methods=[method], out=str(tmp_path))
        (result,) = evaluate(config, ["synthetic:7"], executor, 1).results
        return result

    register_overdose(1)
    beamzero.register_selector("mine", lambda attempt: [0, 4, 8])
    with open_executor(1) as (executor, _):
        remote_result = evaluate_method(executor, build_protocol("mine"), "mine")
    assert remote_result.objective == pytest.approx(compute_objective(build_protocol("overdose")), rel=1e-3)
    objectives, angles = [], []
    for number in (1, 2):
        register_overdose(number)
        beamzero.register_selector("mine", lambda attempt, number=number: [number, 4, 8])
        objectives.append(evaluate_method(SynchronousExecutor(), build_protocol("mine"), "equispaced").objective)
        angles.append(evaluate_method(SynchronousExecutor(), "prostate", "mine").angles_deg[0])
    assert objectives[0] == pytest.approx(remote_result.objective) and objectives[1] > 1.05 * objectives[0]
    assert angles == [30, 60]


def test_a_selectors_result_is_final_and_finalists_obey_the_rules():
    def run_selector(beams):
        def select_fixed_beams(attempt):
            attempt.score([(0, 1, 2), (0, 1, 3), (2, 4, 8)])
            return beams

        beamzero.register_selector("mine", select_fixed_beams)
        config = make_plan_config(constraints=beamzero.Constraints(fixed=[0]))
        return plan_by_method(inputs, config, "mine").beams

    inputs = load_small_inputs()
    assert run_selector([5, 0, 6]) == (0, 5, 6)
    assert run_selector([0, 1, 3]) == (0, 1, 3)  # though the set without the fixed beam is better
    for invalid, message in (([0, 120, 240], "indices"), (None, "indices"), ([1, 2, 3], "obey"), ([0, 1], "3 beams")):
        with pytest.raises(beamzero.InputError, match=message):
            run_selector(invalid)


def test_mistakes_in_registering_are_named():
    for register, name in ((beamzero.register_selector, "search"), (beamzero.register_penalty, "overdose")):
        with pytest.raises(beamzero.InputError, match="is built in"):
            register(name, print)
    with pytest.raises(beamzero.InputError, match="small letters"):
        beamzero.register_selector("mine@3", print)
    with pytest.raises(beamzero.InputError, match="type cannot be 'mine'"):
        load_protocol(build_protocol("mine"))
    beamzero.register_penalty("mine", lambda dose, share, limit: dose.mean())
    with pytest.raises(beamzero.InputError, match="one value for each row"):
        compute_objective(build_protocol("mine"))


def test_a_stored_protocol_opens_without_its_penalty_and_a_pickled_one_carries_it():
    register_overdose(1)
    protocol = load_protocol(build_protocol("mine"))
    stored, pickled = protocol.model_dump_json(exclude_unset=True), pickle.dumps(protocol)
    REGISTERED_PENALTIES.clear()
    assert callable(pickle.loads(pickled).structures["Rectum"].penalties[0].function)
    with pytest.raises(beamzero.InputError, match="register_penalty"):
        _ = Protocol.model_validate_json(stored).structures["Rectum"].penalties[0].function
