"""Builds the tiny checkpoints that the tests run; see `python -m tools.make_checkpoints --help`."""
