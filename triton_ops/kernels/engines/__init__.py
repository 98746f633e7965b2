"""General kernels that take their mathematics as formulas."""
