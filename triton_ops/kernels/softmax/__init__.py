"""`softmax` and `log_softmax`, on the row engine."""
