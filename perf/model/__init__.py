"""Times whole training steps of the built-in models, or of a user's own."""
