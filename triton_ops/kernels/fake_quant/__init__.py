"""Fake quantisation, which keeps one or two bits an element for its backward pass."""
