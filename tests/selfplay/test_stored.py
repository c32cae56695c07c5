"""Each directory in stored/ is a run that the version of that name wrote, with RUN's options and episodes=1."""

import shutil
from pathlib import Path

import pytest
import yaml
from small import load_small_inputs, make_plan_config, plan_by_method

from beamzero.cases.cohort import load_case
from beamzero.networks.checkpoint import Checkpoint
from beamzero.networks.storage import load_record
from beamzero.scripts.main import main
from beamzero.selfplay.records.game_log import read_games
from beamzero.selfplay.records.run_dir import FORMAT_VERSION, OLDER_VERSIONS

RUN = ["train", "runtime=inline", "count=2", "val_count=1", "game.games=1", "network.channels=4", "network.blocks=1"]
RUN += ["val_tasks=2", "val_budget=0"]  # which the stored runs predate
pytestmark = pytest.mark.parametrize(
    "stored", sorted((Path(__file__).parents[1] / "stored").glob("*/")), ids=lambda p: p.name
)


def test_the_same_command_resumes_a_stored_run(stored, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    assert main([*RUN, "episodes=2", "minutes=1000", f"run_dir={run}"]) == 0
    assert Checkpoint.load(run / "checkpoints" / "latest.pt").provenance.games == 2
    logged = list(read_games(run))
    assert [episode.number for _, episode in logged] == ([0, 1] if (stored / "games").exists() else [1])
    problem, episode = logged[-1]
    assert (
        problem.pose(episode.task, load_case(episode.task.patient.replace("_", ":"))).rules.beams == episode.task.beams
    )


def test_a_stored_run_resumes_with_its_own_machine_file_and_no_other(stored, tmp_path, capsys):
    run, machine = shutil.copytree(stored, tmp_path / "run"), {}
    state = load_record(run / "state" / "current.pt", "run state", FORMAT_VERSION, OLDER_VERSIONS)["state"]
    for key, value in state["identity"]["the machine"].items():
        section, _, name = key.rpartition(".")
        (machine.setdefault(section, {}) if section else machine)[name] = value
    command = [*RUN, "episodes=2", "minutes=1000", f"run_dir={run}", f"machine={tmp_path / 'linac.yaml'}"]
    (tmp_path / "linac.yaml").write_text(yaml.safe_dump(machine | {"off_axis": {"slope": 0.03}}))
    assert main(command) != 0
    assert "the machine changed" in " ".join(capsys.readouterr().err.split())
    (tmp_path / "linac.yaml").write_text(yaml.safe_dump(machine))
    assert main(command) == 0
    assert ("earlier dose model" in " ".join(capsys.readouterr().err.split())) == ("off_axis" not in machine)


def test_a_stored_checkpoint_plans(stored):
    inputs = load_small_inputs(checkpoint=str(stored / "checkpoints" / "best.pt"))
    plan = plan_by_method(inputs, make_plan_config(beams=5, budget=4, finalists=1))
    assert (plan.method, plan.notes) == ("search", inputs.case.notes)
