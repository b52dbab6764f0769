"""Helpers that log in to a test host, and change the ssh_config for it."""

from dlctl.backends.connector import Connector
from dlctl.spec.cluster.config import HostSettings


def run_on_host(name="h1", command="echo hello", connector=None, **settings):
    """Run a command on a host, and return the start of its output."""
    stream = (connector or Connector()).open(name, HostSettings(**settings), command)
    try:
        return (stream.receive(100).lstrip() or stream.receive(100)).lstrip()
    finally:
        stream.close()


def configure(ssh, text):
    """Put `text` at the top of the test's ssh_config."""
    # The system's ssh ignores HOME, so the config must name the test's known_hosts and key.
    paths = f"Host *\n  UserKnownHostsFile {ssh}/known_hosts\n  IdentityFile {ssh}/id_ed25519\n"
    (ssh / "config").write_text(f"{text}\n{(ssh / 'config').read_text()}{paths}")
