"""Holds each workload to its budget, with no GPU."""
