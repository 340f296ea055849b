"""What times things: `thinmat bench`, and `compare` and `sparsify_inputs`, whose reports give a speed-up."""
