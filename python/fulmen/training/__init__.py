"""Trains an indexer for a Llama or Qwen model, on PyTorch. docs/models.md has the method."""
