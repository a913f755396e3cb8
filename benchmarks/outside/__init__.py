"""The time to a trustworthy answer on other people's models: `python -m benchmarks.outside --help`.

cases.py lists what is run, from models/ and simulated.py. The speed benchmark's workers and
engines run it. results.py keeps and judges the runs, and report.py prints them.
"""
