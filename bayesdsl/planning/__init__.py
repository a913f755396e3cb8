"""From a program to a plan, and to the alternatives that warm-up may race against it."""
