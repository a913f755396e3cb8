"""bayesdsl on a GPU, beside NumPyro on the same card and its own single core: `python -m benchmarks.gpu --help`.

workloads.py lists what is run. contest.py runs it in rounds, as schedule.py directs. Each task (tasks.py) is a new
process (launch.py, worker.py) that calls one of engines/. measures.py reads the draws, standings.py judges the runs,
and report.py shows the outcome. defaults.py times default calls instead.
"""
