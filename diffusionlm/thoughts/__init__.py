"""Thoughts that gradients pass through."""
