"""The blocked layouts NC1HWC0 and FRACTAL_NZ."""
