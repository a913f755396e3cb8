"""What a model says of outcomes: simulation, prediction and the log likelihood of each row."""
