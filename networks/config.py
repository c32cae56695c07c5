"""The size of a network."""

from dataclasses import dataclass

from beamzero.errors import InputError


@dataclass
class NetworkConfig:
    channels: int = 32
    blocks: int = 3
    # For ablations.
    hide_anatomy: bool = False
    hide_duals: bool = False

    def __post_init__(self) -> None:
        if not (4 <= self.channels <= 512 and 1 <= self.blocks <= 32):
            raise InputError("network.channels must be 4 to 512 and network.blocks 1 to 32")
