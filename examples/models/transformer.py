"""A word-level Transformer language model."""

import torch
from torch import Tensor, nn

HEAD_WIDTH = 32


class Transformer(nn.Module):
    """Pre-norm, with learnt positions, and its embedding tied to its output layer."""

    def __init__(self, words: int, length: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // HEAD_WIDTH, 4 * width, dropout, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, words, bias=False)
        self.output.weight = nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        """From (batch, time) tokens to (batch, time, words) scores for the tokens that follow."""
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.size(1), tokens.device)
        states = self.embedding(tokens) + self.positions
        for block in self.blocks:
            states = block(states, mask, is_causal=True)
        return self.output(self.norm(states))
