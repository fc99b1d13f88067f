"""The fallback ladder: the backends that can run a model, tried from the top down."""
