"""No command replaces a file that a user made or changed, and each can be run twice."""

import pytest
from small import COARSE_OPTIONS, TINY_RUN_OPTIONS

from beamzero.output import OutputDirectory
from beamzero.scripts import bench
from beamzero.scripts.main import main

# Each command, with a file that it writes.
COMMANDS = {
    "inspect": ("case=synthetic out={out}/x.json", "x.json"),
    "fit-machine": ("scans={data}/beam/measured_6mv.csv source=pymedphys out={out}/x.yaml", "x.yaml"),
    "bench": ("suite=mcts out={out}/x.json", "x.json"),
    "evaluate": ("count=1 methods=[equispaced] workers=1 out={out} " + " ".join(COARSE_OPTIONS), "results.csv"),
    "train": ("runtime=inline episodes=1 run_dir={out} " + " ".join(TINY_RUN_OPTIONS), "config.yaml"),
}


@pytest.fixture
def run_command(request, tmp_path, monkeypatch):
    row = {"name": "a", "case": "b", "ours_s": 1.0, "baseline": None, "baseline_s": None}
    monkeypatch.setattr(bench, "_measure_suite", lambda suite, config: [row])

    def run_command(command):
        data = request.getfixturevalue("data") if command == "fit-machine" else None
        return main([command, *(option.format(out=tmp_path, data=data) for option in COMMANDS[command][0].split())])

    return run_command


@pytest.mark.parametrize("command", COMMANDS)
def test_a_users_file_stays_ours_is_replaced_and_an_edited_one_stays(command, run_command, tmp_path, capsys):
    path = tmp_path / COMMANDS[command][1]
    path.write_text("structures: {PTV: }\n")
    status = 0 if command == "train" else 2  # it writes its settings under another name
    assert run_command(command) == status and path.name in capsys.readouterr().err
    assert path.read_text() == "structures: {PTV: }\n"
    assert command == "train" or list(tmp_path.iterdir()) == [path]
    path.unlink()
    assert run_command(command) == run_command(command) == 0
    edited = path.read_bytes().replace(b"1", b"2", 1)
    path.write_bytes(edited)
    assert run_command(command) == status and path.read_bytes() == edited


def test_an_evaluation_does_not_replace_a_plans_report(run_command, tmp_path):
    for name in ("plan.json", "report.html"):
        OutputDirectory(tmp_path).write_text(name, "the plan")
    assert run_command("evaluate") == 2 and (tmp_path / "report.html").read_text() == "the plan"
