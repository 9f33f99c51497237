"""Spending more compute on an answer at test time."""
