"""The settings of the agent's turn."""

from dataclasses import dataclass

from beamzero.mcts.config import TreeConfig


@dataclass(frozen=True)
class AgentConfig:
    """Counts are for each task. The **progress** of a search runs from 0 to 1. The defaults are those of `search`."""

    tree: TreeConfig
    iterations: int = 8  # of the first stage of sequential halving; 0 solves every set to the end
    root_count: int = 3
    root_separation_deg: float = 50.0  # the summed angle between two roots
    offered_count: int = 20  # of the policy's exchanges of each root, which the posterior observes
    exchange_count: int = 3  # of those, which are evaluated whatever the posterior says
    value_weight: float = 0.5  # of the value head's prediction in a root's priority for those evaluations
    revisit_cost: float = 0.001  # in that priority, for each exchange of the root that has been evaluated
    multi_start_progress: float = 0.5  # until which a root's score counts only in part towards that priority
    leaf_count: int = 4  # of the trees' nodes, which are evaluated
    retained_count: int = 2  # of the next best nodes, from which the next turn searches further trees
    leaf_separation_deg: float = 25.0
    exploration_weight: float = 1.5  # on the posterior's standard deviation; it falls to 0 in the second half
    audit_fraction: float = 0.0  # of the sets: they are solved to the end, to train the extrapolation head
