"""One module for each engine, with `run(job, data) -> Run`. None has tracing or compilation inside its timed part."""
