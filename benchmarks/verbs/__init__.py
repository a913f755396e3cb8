"""The CPU time of every public verb: its first call, its second, and the first of a process that finds the cache."""
