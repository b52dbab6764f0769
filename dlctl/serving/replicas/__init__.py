"""The server's handles to its replicas, which are processes on hosts or threads of the server."""
