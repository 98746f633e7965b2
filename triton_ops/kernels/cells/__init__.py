"""The gate arithmetic of the recurrent cells."""
