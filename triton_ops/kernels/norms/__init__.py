"""RMSNorm and LayerNorm, on the row engine."""
