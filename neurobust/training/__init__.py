"""The base of all training methods, the supervised one, and their optimisers."""
