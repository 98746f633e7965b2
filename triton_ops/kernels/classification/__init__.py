"""`cross_entropy` and `nll_loss`, on the row engine."""
