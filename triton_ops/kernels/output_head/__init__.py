"""A linear layer and the loss over its logits, a chunk at a time."""
