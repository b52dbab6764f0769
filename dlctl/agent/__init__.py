"""The agent: the process on each host that carries out the launcher's calls and runs the tasks.

The launcher sends this package and `protocol` to a host as source, so both may import only each
other and the standard library. Every launch waits while the agent compiles what it imports, so
modules that hold only types are imported under TYPE_CHECKING.
"""
