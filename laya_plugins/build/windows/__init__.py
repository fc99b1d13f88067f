"""The windows that a model is trained on: their definitions, and their place in a bundle."""
