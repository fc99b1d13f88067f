"""The fallback ladder: the ways of running a model, tried from the top."""
