"""The kinds of model. The pipeline uses each only through `stages.ladder.base.Model`."""
