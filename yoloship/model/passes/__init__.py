"""Pure passes from a model to a model. Every name that remains keeps its value."""
