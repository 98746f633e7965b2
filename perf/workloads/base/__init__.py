"""What the rows are made of: the kinds of workload, model shapes and reference optimizers."""
