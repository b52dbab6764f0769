"""Serves a trained model, over HTTP (`dlctl serve`) or to Python callers (ParallelInference).

A request passes through http/, batcher.py and replicas/ in the server, and then through worker/
in a replica. replica_manager.py keeps the replicas running, and switches them to new weights.
"""
