"""What a task trains for, and how its test set is scored."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from loaders.wikitext import NO_TARGET

CUT_OFF = 10


@dataclass(frozen=True)
class Objective:
    loss: Callable[[Tensor, Tensor], Tensor]
    scores: Callable[[Tensor, Tensor], dict[str, Tensor]]  # by name, a number for each example
    report: Callable[[Tensor], Tensor] = lambda mean: mean


def _word_loss(outputs: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    return functional.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction=reduction)


def _word_scores(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    return {"perplexity": _word_loss(outputs, targets, "none")[targets.flatten() != NO_TARGET]}


def _ranking_scores(outputs: Tensor, _: Tensor) -> dict[str, Tensor]:
    """The rated item comes first. Ties and NaN count against it."""
    place = (~(outputs < outputs[:, :1])).sum(1)
    hit = place <= CUT_OFF
    return {"hit_rate": hit, "ndcg": hit / torch.log2(place + 1)}


CLASSIFICATION = Objective(
    functional.cross_entropy, lambda outputs, labels: {"accuracy": outputs.argmax(1) == labels}
)
NEXT_WORD = Objective(_word_loss, _word_scores, report=torch.exp)
RANKING = Objective(functional.binary_cross_entropy_with_logits, _ranking_scores)
