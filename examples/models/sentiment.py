"""An LSTM that classifies a text."""

from torch import Tensor, nn

PADDING = 0


class TextClassifier(nn.Module):
    def __init__(self, words: int, width: int, layers: int, classes: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width, padding_idx=PADDING)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)
        self.output = nn.Linear(width, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        """From (batch, time) tokens, padded at the end, to scores from the mean of the states."""
        states, _ = self.lstm(self.embedding(tokens))
        is_word = (tokens != PADDING).unsqueeze(2)
        return self.output((states * is_word).sum(1) / is_word.sum(1).clamp(min=1))
