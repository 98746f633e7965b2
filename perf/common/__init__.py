"""What the commands share: the machine, result files, tables, plots and worker processes."""
