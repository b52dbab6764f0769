"""The HTTP server, which speaks the Open Inference Protocol (KServe v2)."""
