"""Losses over token scores, each with the batches that it trains on."""
