"""The code that runs inside a replica: it loads the model with torch, and runs batches."""
