"""The one way to write a file, and that there is no other."""

import ast
import errno
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from beamzero.errors import InputError
from beamzero.output import MANIFEST_NAME, OutputDirectory

ROOT = Path(__file__).parents[1]
CHANGES_FILES = re.compile(
    r"save_as|dcmwrite|savez\w*|savetxt|savemat|savefig|tofile|WriteImage|SummaryWriter|\w*FileHandler|touch|truncate|"
    r"unlink|rmdir|rmtree|symlink_to|(np|torch|OmegaConf)\.save|"
    r"shutil\.(copy|copy2|copyfile|copytree|move)|os\.(remove|rename|replace|open)"
)
# Calls that touch no file of a user's, and why.
ALLOWED_CALLS = {
    "to the path that StagedFiles.create_file yields": {
        "exports/dicom.py": {"save_as"},
        "exports/fluence.py": {"savez_compressed"},
        "exports/matrad.py": {"savemat"},
        "exports/kinds.py": {"WriteImage", "open"},
        "exports/problem.py": {"savez", "ZipFile", "open"},
    },
    "to memory": {"networks/storage.py": {"save"}, "reports/figures.py": {"savefig"}},
    "in a private temporary directory": {
        "benchmarks/dicom_series.py": {"save_as"},
        "benchmarks/external/arc_speed.py": {"savez"},
        "benchmarks/external/dicom_exports.py": {"save_as"},
        "benchmarks/speed/tg119.py": {"savez"},
        "runtime/temporary_directory.py": {"open", "rmtree"},
    },
    "by developers' scripts, to the repository's tables and figures or to their work directory": {
        "benchmarks/monte_carlo.py": {"savez"},
        "benchmarks/figures/example_plan.py": {"savefig"},
        "benchmarks/agent_gaps.py": {"open"},
        "benchmarks/figures/agent_tables.py": {"savefig"},
        "benchmarks/slabs.py": {"open", "write_text"},
    },
    "TensorBoard only adds files under new names": {"selfplay/records/metrics_writer.py": {"SummaryWriter"}},
}


def find_file_mutations(source):
    for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
        *owner, name = ast.unparse(call.func).split(".")
        arguments = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
        modes = [a.value for a in arguments if isinstance(a, ast.Constant) and isinstance(a.value, str)]
        if (
            CHANGES_FILES.fullmatch(name)
            or CHANGES_FILES.fullmatch(".".join([*owner, name]))
            or (
                name in ("open", "ZipFile", "File") and any(re.fullmatch(r"[bt]?([wax]|rb?\+).{0,3}", m) for m in modes)
            )
            # A Path's methods of these names take one argument, and an OutputDirectory's or a string's take two.
            or (owner and name in ("write_text", "write_bytes", "rename", "replace") and len(call.args) == 1)
        ):
            yield name


def test_no_source_writes_a_file_any_other_way():
    allowed = {path: names for group in ALLOWED_CALLS.values() for path, names in group.items()}
    packages = [path.parent for path in ROOT.glob("*/__init__.py") if path.parent.name != "beamzero"]
    packages.append(ROOT / "beamzero" / "api")
    found = {
        f"{file}: {name}"
        for path in (path for package in packages for path in package.rglob("*.py"))
        if (file := path.relative_to(ROOT).as_posix()) and "/peers/" not in file
        for name in find_file_mutations(path.read_bytes())
        if name not in allowed.get(file, ())
    }
    assert len(packages) > 10 and not found


@pytest.mark.parametrize(
    "line",
    ["p.write_text(t)", "open(p, 'w')", "p.open(mode='ab')", "torch.save(x, p)", "a.replace(b)", "shutil.move(a, b)"],
)
def test_the_search_for_other_ways_finds_them(line):
    assert list(find_file_mutations(line))


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.name != MANIFEST_NAME}


def test_a_failed_write_leaves_the_old_file_and_says_why_in_a_line(tmp_path):
    directory = OutputDirectory(tmp_path)
    directory.write_text("dvh.csv", "old")
    with (
        pytest.raises(OSError, match=r"dvh\.csv: No space left$"),
        directory.stage_files() as staged_files,
        staged_files.create_file("dvh.csv") as path,
    ):
        path.write_text("half of the ne")
        raise OSError("Traceback (most recent call last): ...") from OSError(errno.ENOSPC, "No space left")
    assert read_files(tmp_path) == {"dvh.csv": "old"} and not directory.find_unmanaged_files(["dvh.csv"])


def test_without_a_sound_manifest_nothing_is_removed(tmp_path):
    directory = OutputDirectory(tmp_path)
    directory.write_text("dvh.csv", "old")
    (tmp_path / MANIFEST_NAME).write_text("[1")
    directory.remove_files(["dvh.csv"])
    assert directory.find_unmanaged_files(["dvh.csv", "plan.json"]) == ["dvh.csv"]


def test_a_file_edited_during_the_work_a_link_and_another_commands_file_all_stay(tmp_path):
    directory = OutputDirectory(tmp_path, "inspect")
    directory.write_text("edited", "ours")
    OutputDirectory(tmp_path, "fit-machine").write_text("machine", "fitted")
    (tmp_path / "link").symlink_to("machine")
    with pytest.raises(InputError, match="edited"), directory.stage_files() as staged_files:
        staged_files.write_text("edited", "new")
        (tmp_path / "edited").write_text("mine")
    for name in ("link", "machine", MANIFEST_NAME):
        with pytest.raises(InputError, match=name):
            directory.check_writable([name])
    assert read_files(tmp_path) == {"edited": "mine", "machine": "fitted", "link": "fitted"}


def test_saves_rotate_but_not_over_or_from_an_edited_file(tmp_path):
    (tmp_path / "current").write_text("0")
    directory = OutputDirectory(tmp_path)
    directory.register_files(["current", "previous"])
    for save in "123":
        directory.rename_file("current", "previous")
        directory.write_text("current", save)
    assert read_files(tmp_path) == {"current": "3", "previous": "2"}
    (tmp_path / "previous").write_text("mine")
    directory.register_files(["previous"])
    for names in (("current", "previous"), ("previous", "current")):
        with pytest.raises(InputError, match="previous"):
            directory.rename_file(*names)
    assert read_files(tmp_path) == {"current": "3", "previous": "mine"}


def test_a_backup_replaces_no_earlier_backup(tmp_path):
    (tmp_path / "a.csv").write_text("second")
    (tmp_path / "a.old.csv").write_text("first")
    OutputDirectory(tmp_path).move_to_backup("a.csv")
    assert read_files(tmp_path) == {"a.old.csv": "first", "a.old2.csv": "second"}


def test_writers_that_share_a_directory_lose_no_entry(tmp_path):
    names, path = list(map(str, range(40))), tmp_path / "new" / "cache"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: OutputDirectory(path).write_text(name, name), names))
    assert len(read_files(path)) == 40 and not OutputDirectory(path).find_unmanaged_files(names)
