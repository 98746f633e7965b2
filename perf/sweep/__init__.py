"""Times workloads beside their rivals, and compares two such sweeps."""
