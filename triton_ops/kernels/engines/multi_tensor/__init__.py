"""The optimizer engine: one launch updates any number of tensors, through a table of pointers."""
