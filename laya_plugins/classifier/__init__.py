"""`LayaClassifier`: the cache stage alone, around a model in this process."""
