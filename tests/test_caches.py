import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("first", ["beamzero", "numba"])
def test_compiled_code_and_figures_need_neither_a_writable_install_nor_a_home(first, tmp_path):
    # Files instead of directories, as permissions do not bind root.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "compiled.py").write_text(
        f"import {first}, beamzero, numba, matplotlib\nmatplotlib.get_cachedir()\n"
        "@numba.njit(cache=True)\ndef one():\n    return 1\nprint(one())"
    )
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "NUMBA_", "MPL"))}
    environment = inherited | {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, tmp_path / "compiled.py"], env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1\n", "")
    (directory,) = tmp_path.glob("beamzero-cache-*")
    assert directory.stat().st_mode & 0o777 == 0o700 and any(directory.rglob("*.nbi"))
