"""One module for each engine. Its `prepare(task, data)` compiles, and returns the function that is timed."""
