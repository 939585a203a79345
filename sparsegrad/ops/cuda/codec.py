"""The Elias-Fano code of csrc/codec.c."""

import torch
from torch import Tensor

from sparsegrad.ops import plan
from sparsegrad.ops.cuda import driver
from sparsegrad.ops.cuda.arguments import exactly, sums_before
from sparsegrad.ops.interface import LENGTH, OWNER, QUOTA, START, upload


def _located(segments: Tensor, device: torch.device) -> tuple[tuple[Tensor, int], int, int]:
    """The segments, with where each begins among the positions and among all ranks' bytes.

    Then the numbers of positions and of bytes.
    """
    apart = segments.clone()
    apart[:, OWNER] = torch.arange(len(segments), device="cpu")
    sizes = segments.new_tensor(plan.coded_sizes(apart, len(apart)))
    by_owner = segments[:, OWNER].argsort(stable=True)
    first_bytes = torch.empty_like(sizes).index_copy_(0, by_owner, sums_before(sizes[by_owner]))
    quotas = segments[:, QUOTA]
    columns = segments[:, START], segments[:, LENGTH], quotas, sums_before(quotas), first_bytes
    table = upload(torch.stack(columns, 1), device)
    return (table, len(table)), int(quotas.sum()), int(sizes.sum())


def encode(segments: Tensor, owner: int, positions: Tensor, size: int) -> Tensor:
    table, count, coded = _located(segments[segments[:, OWNER] == owner], positions.device)
    if (len(exactly(torch.int64, positions)), size) != (count, coded):
        raise ValueError("the positions or the message's length do not match the quotas")
    words, program = positions.new_zeros(size // 8 + 1), driver.program_on(positions.device)
    program.launch_threads("encode", count, *table, positions, count, words, program.fault)
    return words.view(torch.uint8)[:size]


def decode(segments: Tensor, ranks: int, messages: Tensor) -> Tensor:
    size = sum(plan.coded_sizes(segments, ranks))  # which also checks the owners
    if len(exactly(torch.uint8, messages)) != size:
        raise ValueError("damaged message: it has the wrong length")
    table, count, _ = _located(segments, messages.device)
    program = driver.program_on(messages.device)
    ones = messages.new_zeros(size + 1, dtype=torch.int64)
    positions = ones.new_empty(count)
    program.launch_threads("count_ones", size, messages, size, ones)
    program.launch_threads(
        "decode", count, *table, messages, ones.cumsum_(0), positions, count, program.fault
    )
    return positions
