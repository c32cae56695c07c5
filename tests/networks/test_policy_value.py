from dataclasses import replace

import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.nn.functional import normalize, pad

from beamzero.networks.config import NetworkConfig
from beamzero.networks.features import ANATOMY_NAMES, EXCHANGE_FEATURE_NAMES, FEATURE_NAMES, GLOBAL_FEATURE_NAMES
from beamzero.networks.policy_value import NO_REMOVAL, PolicyValueNetwork, StateActionBatch

DIRECTION_COUNT, SELECTED_COUNT, ACTION_COUNT = 40, 3, 25
SOLVED = GLOBAL_FEATURE_NAMES.index("solved")


def create_random_network(**settings):
    """With no layer at zero, as after training."""
    torch.manual_seed(0)
    network = PolicyValueNetwork(NetworkConfig(**settings)).requires_grad_(False)
    for parameter in network.parameters():
        parameter.normal_(0, 0.15)
    return network


def create_random_batch(states=1, solved=1):
    global_features = torch.randn(states, len(GLOBAL_FEATURE_NAMES))
    global_features[:, SOLVED] = solved
    return StateActionBatch(
        directions=normalize(torch.randn(states, DIRECTION_COUNT, 3), dim=2),
        features=torch.randn(states, DIRECTION_COUNT, len(FEATURE_NAMES)),
        global_features=global_features,
        selected_count=torch.full((states,), SELECTED_COUNT),
        beam_count=torch.full((states,), 5),
        removed_indices=torch.randint(NO_REMOVAL, SELECTED_COUNT, (states, ACTION_COUNT)),
        added_indices=torch.randint(SELECTED_COUNT, DIRECTION_COUNT, (states, ACTION_COUNT)),
        exchange_features=torch.randn(states, ACTION_COUNT, len(EXCHANGE_FEATURE_NAMES)),
    )


def are_outputs_close(output, expected):
    return all(
        torch.allclose(a[:1], b, atol=1e-3, rtol=1e-3)
        for a, b in zip(*map(get_fields, (output, expected)), strict=True)
    )


def get_fields(output):
    return vars(output).values()


def test_neither_the_order_of_the_candidates_nor_a_rotation_matters():
    network, batch = create_random_network(), create_random_batch()
    order = torch.cat(
        [torch.randperm(SELECTED_COUNT), SELECTED_COUNT + torch.randperm(DIRECTION_COUNT - SELECTED_COUNT)]
    )
    rotation, indices = torch.tensor(Rotation.from_rotvec([0.3, -1, 2]).as_matrix()).float(), order.argsort()
    moved = replace(
        batch,
        directions=batch.directions[:, order] @ rotation,
        features=batch.features[:, order],
        removed_indices=torch.where(batch.removed_indices == NO_REMOVAL, NO_REMOVAL, indices[batch.removed_indices]),
        added_indices=indices[batch.added_indices],
    )
    assert are_outputs_close(network(moved, SELECTED_COUNT), network(batch, SELECTED_COUNT))


def test_padding_and_other_states_change_nothing():
    network, both = create_random_network(), create_random_batch(2)
    first = StateActionBatch(*(part[:1] for part in get_fields(both)))
    padded = replace(both, directions=pad(both.directions, (0, 0, 0, 9)), features=pad(both.features, (0, 0, 0, 9)))
    assert are_outputs_close(network(padded, SELECTED_COUNT + 2), network(first, SELECTED_COUNT))


def test_a_direction_sees_the_others():
    network, batch = create_random_network(), create_random_batch()
    batch = replace(batch, added_indices=batch.added_indices.clamp(max=30))
    features = batch.features.clone()
    features[:, 31:] *= -1
    assert not are_outputs_close(
        network(replace(batch, features=features), SELECTED_COUNT), network(batch, SELECTED_COUNT)
    )


@pytest.mark.parametrize(
    ("settings", "solved", "sees_anatomy", "sees_duals"),
    [
        ({}, 1, True, True),
        ({}, 0, True, False),
        ({"hide_duals": True}, 1, True, False),
        ({"hide_anatomy": True}, 1, False, True),
    ],
)
def test_what_is_hidden_or_unsolved_has_no_effect(settings, solved, sees_anatomy, sees_duals):
    network, batch, count = create_random_network(**settings), create_random_batch(solved=solved), len(ANATOMY_NAMES)
    for columns, turned, seen in ((slice(count), 1, sees_anatomy), (slice(count, SOLVED), -1, sees_duals)):
        features, global_features = batch.features.clone(), batch.global_features.clone()
        features[..., columns] *= -1
        global_features[..., columns] *= -1
        changed = replace(
            batch,
            features=features,
            global_features=global_features,
            exchange_features=turned * batch.exchange_features,
        )
        assert are_outputs_close(network(changed, SELECTED_COUNT), network(batch, SELECTED_COUNT)) != seen


def run_task_heads(network, states, queries):
    encoded, residuals = (
        network.encode_states(states, SELECTED_COUNT),
        torch.zeros(*queries.shape[:2], len(ANATOMY_NAMES)),
    )
    table, scale = network.pairwise_head(encoded, states.directions, queries, residuals)
    embedding = network.direction_embedding(encoded, states.directions, queries)
    return table, scale, torch.cdist(embedding, embedding, compute_mode="donot_use_mm_for_euclid_dist")


def test_the_pairwise_head_and_the_embedding_depend_on_neither_rotation_nor_padding_nor_other_queries():
    network, states, queries = create_random_network(), create_random_batch(), normalize(torch.randn(1, 12, 3), dim=2)
    rotation = torch.tensor(Rotation.from_rotvec([1, 0.2, -2]).as_matrix()).float()
    directions, features = (pad(part, (0, 0, 0, 5)) for part in (states.directions @ rotation, states.features))
    table, scale, distances = run_task_heads(network, states, queries)
    moved = run_task_heads(
        network, replace(states, directions=directions, features=features), queries[:, :7] @ rotation
    )
    for found, expected in zip(moved, (table[:, :7, :7], scale, distances[:, :7, :7]), strict=True):
        assert torch.allclose(found, expected, rtol=1e-2, atol=1e-4)
    assert torch.equal(table, table.mT)
