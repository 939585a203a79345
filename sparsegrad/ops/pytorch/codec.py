"""The Elias-Fano code of csrc/codec.c."""

import itertools

import torch
from torch import Tensor

from sparsegrad.ops import plan
from sparsegrad.ops.interface import Segment
from sparsegrad.ops.pytorch.selection import owned


def _fields(segment: Segment) -> tuple[int, int, int]:
    """The low bits of a position, and the bytes of the low and of the high field."""
    quota, skipped = segment.quota, segment.length - segment.quota
    if quota == 0 or skipped == 0:
        return 0, 0, 0
    low_bits = (skipped // (2 * quota + 1)).bit_length()
    return low_bits, (quota * low_bits + 7) // 8, (quota + (skipped >> low_bits) + 7) // 8


def _to_bits(numbers: Tensor, width: int) -> Tensor:
    return (numbers[:, None] >> torch.arange(width, device=numbers.device) & 1).view(-1)


def _from_bits(bits: Tensor, count: int, width: int) -> Tensor:
    return (bits.view(count, width) << torch.arange(width, device=bits.device)).sum(1)


def encode(segments: Tensor, owner: int, positions: Tensor, size: int) -> Tensor:
    bits = positions.new_zeros(8 * size, dtype=torch.uint8)
    field = bits
    for segment in owned(segments, owner):
        own, positions = positions[: segment.quota], positions[segment.quota :]
        low_bits, low_bytes, high_bytes = _fields(segment)
        if high_bytes:
            order = torch.arange(segment.quota, device=own.device)
            skipped = own - segment.start - order
            field[: segment.quota * low_bits] = _to_bits(skipped, low_bits)
            field[8 * low_bytes + (skipped >> low_bits) + order] = 1
            field = field[8 * (low_bytes + high_bytes) :]
    return _from_bits(bits, size, 8).to(torch.uint8)


def _decode_segment(segment: Segment, code: Tensor) -> Tensor:
    low_bits, low_bytes, high_bytes = _fields(segment)
    order = torch.arange(segment.quota, device=code.device)
    if not high_bytes:
        return segment.start + order
    bits = _to_bits(code, 8)
    ones = bits[8 * low_bytes :].nonzero().view(-1)
    if len(ones) == segment.quota:
        low = _from_bits(bits[: segment.quota * low_bits], segment.quota, low_bits)
        offsets = ((ones - order) << low_bits | low) + order
        if (offsets.diff() > 0).all() and offsets[-1] < segment.length:
            return segment.start + offsets
    raise ValueError("damaged message: its positions do not fit their segment")


def decode(segments: Tensor, ranks: int, messages: Tensor) -> Tensor:
    sizes = plan.coded_sizes(segments, ranks)
    if len(messages) != sum(sizes):
        raise ValueError("damaged message: it has the wrong length")
    cursors = [0, *itertools.accumulate(sizes)]
    positions = [messages.new_empty(0, dtype=torch.int64)]
    for segment in map(Segment._make, segments.tolist()):
        start = cursors[segment.owner]
        cursors[segment.owner] += sum(_fields(segment)[1:])
        positions.append(_decode_segment(segment, messages[start : cursors[segment.owner]]))
    return torch.cat(positions)
