"""The example models, one a file."""
