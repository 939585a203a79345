"""A word-level LSTM language model."""

from torch import Tensor, nn


class LanguageModel(nn.Module):
    """Its embedding is tied to its output layer."""

    def __init__(self, words: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True, dropout=dropout * (layers > 1))
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(width, words)
        self.output.weight = nn.init.uniform_(self.embedding.weight, -0.1, 0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        """From (batch, time) tokens to (batch, time, words) scores for the tokens that follow."""
        states, _ = self.lstm(self.dropout(self.embedding(tokens)))
        return self.output(self.dropout(states))
