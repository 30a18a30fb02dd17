"""The model as the evaluator meets it: calling it, its hints, and other gradients for it."""
