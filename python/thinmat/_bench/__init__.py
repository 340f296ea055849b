"""`thinmat bench`: the cases of thinmat-bench, run through PyTorch beside more peers."""
