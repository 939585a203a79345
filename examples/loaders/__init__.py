"""The example data sets, one a file."""
