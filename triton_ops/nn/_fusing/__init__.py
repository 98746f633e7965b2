"""How `fuse` traces a block's `forward` into a `torch.fx` graph, rewrites it, and runs it."""
