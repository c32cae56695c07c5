"""The entry point of this package, for `networks.storage`."""

from typing import Any

from beamzero.agent.network_evaluator import NetworkEvaluator
from beamzero.legacy.checkpoint import RingCheckpoint
from beamzero.legacy.ring_evaluator import RingEvaluator
from beamzero.legacy.ring_network import RingNetwork
from beamzero.legacy.ring_training import RingImitation, RingSelfPlay
from beamzero.legacy.runs import RingRunState, RingTaskSampler
from beamzero.networks.checkpoint import Checkpoint
from beamzero.selfplay.algorithms.self_play import Imitation, SelfPlay
from beamzero.selfplay.records.run_dir import RunState
from beamzero.selfplay.tasks import TaskSampler

REPLACEMENTS: dict[type, type] = {Checkpoint: RingCheckpoint, NetworkEvaluator: RingEvaluator}  # for planning
REPLACEMENTS |= {RunState: RingRunState, TaskSampler: RingTaskSampler, SelfPlay: RingSelfPlay, Imitation: RingImitation}


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that turn `record`, a checkpoint or run state of format 1, into today's format."""
    if record["kind"] == "checkpoint":
        return {"architecture": RingNetwork.architecture, "encoder": RingNetwork.encoder}
    state = record["state"]
    return {"state": state | {"ring": True, "identity": state["identity"] | {"algorithm": "self_play"}}}
