"""The front's hold on its replicas: tasks on hosts, or threads of its own."""
