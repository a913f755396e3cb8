"""From a plan to draws."""
