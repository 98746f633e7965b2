"""The Huber, triplet and normal KL losses, as passes of the pointwise engine."""
