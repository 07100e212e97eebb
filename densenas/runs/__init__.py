"""A `Config`, the `Run` that it describes, the `ModelFile`s in that, and the stages between."""
