"""The Averager: residual, agreement, saved state and statistics. It knows nothing of DDP."""
