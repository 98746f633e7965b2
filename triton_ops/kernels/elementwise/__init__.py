"""Elementwise operators, from a value formula and one gradient formula per operand."""
