"""Structured output: a request's schema or pattern as a grammar, and that as a mask for the sampler."""
