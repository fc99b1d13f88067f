"""The cache of model scores. It never stores decisions: rules and gates run on every record."""
