"""The two kinds of job, a run file and a script: how their tasks start, and what is fetched."""
