import os
from pathlib import Path

import pytest
import torch

from beamzero.errors import InputError
from beamzero.networks.checkpoint import Checkpoint

VERSION_1 = Path(__file__).parents[1] / "stored" / "0.2.0" / "checkpoints" / "best.pt"


def test_version_1_opens_whole_and_is_saved_with_its_architecture_and_encoder(tmp_path):
    Checkpoint.load(VERSION_1).save(tmp_path / "new.pt")
    old, new = (torch.load(path, weights_only=True) for path in (VERSION_1, tmp_path / "new.pt"))
    assert (old["format_version"], new["format_version"]) == (1, 4)
    assert (new["architecture"], new["encoder"], new["network"]) == (
        "ring_tower",
        "ring_anatomy",
        old["network"] | {"hide_duals": False},
    )
    torch.testing.assert_close(new["weights"], old["weights"], rtol=0, atol=0)
    assert Checkpoint.load(tmp_path / "new.pt").provenance == Checkpoint.load(VERSION_1).provenance


@pytest.mark.parametrize("change", [{"architecture": "sphere_tower"}, {"encoder": "duals"}, {"format_version": 5}])
def test_a_network_of_a_later_release_is_refused_by_name(tmp_path, change):
    Checkpoint.load(VERSION_1).save(tmp_path / "known.pt")
    torch.save(torch.load(tmp_path / "known.pt", weights_only=True) | change, tmp_path / "later.pt")
    with pytest.raises(InputError, match=f" {next(iter(change.values()))}.*needs a newer BeamZero"):
        Checkpoint.load(tmp_path / "later.pt")


def test_a_checkpoint_never_runs_pickled_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"kind": "checkpoint", "weights": Payload()}, tmp_path / "bad.pt")
    with pytest.raises(InputError, match="not a BeamZero checkpoint"):
        Checkpoint.load(tmp_path / "bad.pt")
    assert not (tmp_path / "ran").exists()
