"""Perplexity, sample quality, throughput and their plots."""
