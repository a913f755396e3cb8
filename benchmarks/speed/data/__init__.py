"""The data of each model, as the keyword arguments of its function."""
