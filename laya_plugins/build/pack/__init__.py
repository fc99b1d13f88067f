"""From a trained model and a sample of its data to a bundle that is proved to agree with it."""
