"""Full conditionals in closed form, derived from a program."""
