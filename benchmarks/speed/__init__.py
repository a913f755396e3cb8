"""bayesdsl's speed beside other samplers: `python -m benchmarks.speed --help`.

cases.py lists what is run, from data/ and models/. Each run is a job (jobs.py) that a new process (worker.py) hands to
one of engines/. measures.py judges the draws, and report.py and chart.py show the outcome.
"""
