"""This package builds data sets, decides which worker gets which examples, and loads batches."""
