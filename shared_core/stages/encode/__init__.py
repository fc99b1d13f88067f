"""From a batch's raw values to the numbers that a model was trained on."""
