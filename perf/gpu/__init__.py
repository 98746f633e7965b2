"""`make gpu-check`: what only a GPU can prove, time and tune."""
