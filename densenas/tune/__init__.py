"""`densenas tune`: a study of trials, each a search, a derivation and a retraining."""
