"""Reading, tokenising and ordering data."""
