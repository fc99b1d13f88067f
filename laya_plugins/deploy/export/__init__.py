"""Writing a bundle in the form that a platform deploys."""
