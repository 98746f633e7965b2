"""Argument checks, and the code that the Functions share."""
