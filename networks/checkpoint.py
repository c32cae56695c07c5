"""A trained network, with the record of its training."""

from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from typing import ClassVar, Self

import torch

from beamzero.cases.protocols.protocol import Protocol
from beamzero.errors import InputError
from beamzero.fmo.scorer import Setup
from beamzero.networks import storage
from beamzero.networks.config import NetworkConfig
from beamzero.networks.growth import add_missing_heads
from beamzero.networks.policy_value import PolicyValueNetwork
from beamzero.networks.storage import StoredNetwork, from_record, store_as, to_record

FORMAT_VERSION, OLDER_VERSIONS = 4, (2, 3)
DEFAULT_CHECKPOINT = "general"  # the name of the shipped checkpoint that plans by default


@dataclass(frozen=True)
class Provenance:
    """The problem and the patients that a network was trained on. Patients are given by their fingerprints."""

    protocol: Protocol = store_as("protocol")
    family: str = store_as("family")
    beam_counts: tuple[int, ...] = store_as("beams", default=())
    trained_on: tuple[str, ...] = store_as("trained_on", default=())
    chosen_on: tuple[str, ...] = store_as("chosen_on", default=())  # the validation patients
    steps: int = store_as("steps", default=0)
    games: int = store_as("games", default=0)
    algorithm: str = store_as("algorithm", default="self_play")  # after fitted_q, the score head holds Q values


@dataclass(frozen=True)
class Checkpoint:
    """The content of a checkpoint file."""

    network: StoredNetwork
    provenance: Provenance

    network_type: ClassVar[type[StoredNetwork]] = PolicyValueNetwork
    is_legacy: ClassVar[bool] = False  # the argument of `select_class`

    def save(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically."""
        network, protocol = self.network, self.provenance.protocol.model_dump_json(exclude_unset=True)
        record = {"architecture": network.architecture, "encoder": network.encoder, "network": asdict(network.config)}
        content = {
            "weights": network.export_weights(),
            "provenance": to_record(self.provenance) | {"protocol": protocol},
        }
        storage.save_record(path, "checkpoint", FORMAT_VERSION, record | content)

    @classmethod
    def load(cls, name_or_path: str | Path) -> Self:
        """Read the shipped checkpoint or the file that `name_or_path` names."""
        path = list_shipped_checkpoints().get(str(name_or_path), Path(name_or_path).expanduser())
        record = storage.load_record(path, "checkpoint", FORMAT_VERSION, OLDER_VERSIONS)
        architecture, encoder = record["architecture"], record["encoder"]
        checkpoint_type = storage.select_class(Checkpoint, architecture != PolicyValueNetwork.architecture)
        network = checkpoint_type.network_type(NetworkConfig(**record["network"]))
        if (architecture, encoder) != (network.architecture, network.encoder):
            raise InputError(f"{path} is a {architecture} network on {encoder} features, which needs a newer BeamZero")
        is_older = record["format_version"] < FORMAT_VERSION and not checkpoint_type.is_legacy
        network.load_weights(add_missing_heads(record["weights"]) if is_older else record["weights"])
        protocol = Protocol.model_validate_json(record["provenance"]["protocol"])
        return checkpoint_type(network.eval(), from_record(Provenance, record["provenance"] | {"protocol": protocol}))

    @classmethod
    def create_network(cls, config: NetworkConfig, seed: int) -> StoredNetwork:
        """Return a network of the size `config`, whose random weights depend on `seed` alone."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return cls.network_type(config)

    def find_mismatch(self, setup: Setup, beam_count: int) -> str | None:
        """Return why the network cannot choose `beam_count` beams for `setup`, or None. Only subclasses have limits."""
        return None


def list_shipped_checkpoints() -> dict[str, Path]:
    """Return the paths of the checkpoints in the package, by name."""
    return {path.stem: path for path in Path(str(files("beamzero.networks") / "trained")).glob("*.pt")}
