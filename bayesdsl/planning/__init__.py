"""From a program to a plan: ordered rules, each giving a step or a reason why not."""
