import subprocess
import sys

from beamzero.planning.methods import METHODS
from beamzero.scripts.cli.usage import format_help


def test_the_help_shows_the_defaults_of_fields_groups_and_experiments():
    assert "budget=128 " in format_help("plan") and "sequence=true " in format_help("plan")
    assert "minutes=2 " in format_help("train") and "network=small|large " in format_help("train")


def test_the_help_lists_every_method():
    assert all(f"\n  {name} " in format_help(command) for name in METHODS for command in ("plan", "evaluate"))


INSPECT_WITHOUT_TORCH = """
import sys
import beamzero.cases.readers.dicom.export, beamzero.scripts.cli.defaults
from beamzero.scripts.main import main

assert main(["inspect", "case=synthetic", f"out={sys.argv[1]}"]) == main(["inspect", "cases=synthetic", "count=1"]) == 0
sys.exit("torch" in sys.modules)
"""


def test_configurations_readers_and_inspect_do_not_import_torch(tmp_path):
    subprocess.run([sys.executable, "-c", INSPECT_WITHOUT_TORCH, tmp_path / "case.json"], check=True)
