"""Trains an indexer for a Llama or Qwen model, on PyTorch. docs/indexer.md has the method."""
