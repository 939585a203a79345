"""All knowledge of optimizers and training loops: following them, and one rule a file."""
