"""Other tools' interfaces, so that old code runs with only its import changed."""
