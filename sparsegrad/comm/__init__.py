"""The only calls to torch.distributed, the routes among ranks, and the messages' formats."""
