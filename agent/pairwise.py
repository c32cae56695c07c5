"""Sums over the beams, and over the pairs of beams, of sets of many tasks.

`tables` is [tasks, tables, candidates + 1, columns]. Its last row is zero, and the padding -1 of `sets` [tasks, sets,
beams] selects it. A pairwise table is symmetric, and its sum over a set S is that of table[a, b] over all a and b in S.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


def sum_rows(tables: Tensor, sets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return [tasks, tables, sets, columns]: the sum of the rows of each of `sets`, with `weights` of that shape."""
    rows = _index_rows(tables, sets)
    weights = None if weights is None else weights[:, None].expand(rows.shape).flatten(0, 2)
    sums = embedding_bag(rows.flatten(0, 2), tables.flatten(0, 2), mode="sum", per_sample_weights=weights)
    return sums.unflatten(0, rows.shape[:3])


def sum_other_rows(tables: Tensor, sets: Tensor) -> Tensor:
    """Return [tasks, tables, sets, beams, columns]: `sum_rows` of each of `sets` without each of its beams."""
    rows = _index_rows(tables, sets)
    selected = tables.flatten(0, 2).index_select(0, rows.flatten()).unflatten(0, rows.shape)
    return torch.sub(selected.sum(dim=3, keepdim=True), selected, out=selected)


def sum_pairs(tables: Tensor, sets: Tensor) -> Tensor:
    """Return [tasks, tables, sets]: the sum of the pairwise `tables` over each of `sets`."""
    beams = sets % tables.shape[3]
    indices = (beams[..., None] * tables.shape[3] + beams[..., None, :]).flatten(1)
    entries = tables.flatten(2).gather(2, indices[:, None].expand(-1, tables.shape[1], -1))
    return entries.unflatten(2, (sets.shape[1], -1)).sum(dim=3)


def split_exchange_sums(tables: Tensor, sets: Tensor) -> tuple[Tensor, Tensor]:
    """Return two parts of `sum_pairs` of each of `sets` with each beam replaced by each candidate.

    They are the sum over the retained beams [tasks, tables, sets, beams, 1], and what each candidate adds to it
    [tasks, tables, sets, beams, candidates + 1]. Replacing the padding adds a beam.
    """
    others = sum_other_rows(tables, sets)
    increments = torch.add(tables.diagonal(dim1=2, dim2=3)[:, :, None, None], others, alpha=2)
    removed = (sets % tables.shape[3])[:, None, :, :, None].expand(-1, tables.shape[1], -1, -1, -1)
    removed_increments = increments.gather(4, removed)
    return (removed_increments - others.gather(4, removed)).sum(dim=3, keepdim=True) - removed_increments, increments


def score_pairwise_exchanges(table: Tensor, sets: Tensor) -> Tensor:
    """Return the sums [tasks, sets, beams, candidates + 1] of one pairwise `table` a task over the exchanges."""
    return torch.add(*split_exchange_sums(table[:, None], sets))[:, 0]


def _index_rows(tables: Tensor, sets: Tensor) -> Tensor:
    """Return the indices [tasks, tables, sets, beams] of `sets` among the rows of all `tables`."""
    task_count, table_count, row_count, _ = tables.shape
    first_rows = torch.arange(0, task_count * table_count * row_count, row_count, device=sets.device)
    return first_rows.view(task_count, table_count, 1, 1) + sets[:, None] % row_count
