"""Suggesting scores from a *student*: a linear model that learns from the model's own answers.

`features` turns records into hashed n-grams, `student` fits them to the model's logits, and
`suggester` offers its predictions to the guard. `storage` saves the examples that it learned from.
"""
