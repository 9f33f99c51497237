"""Parsing and display."""
