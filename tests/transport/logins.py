"""Logs in to a test host, and changes the ssh_config that leads there."""

from dlctl.backends.connector import Connector
from dlctl.spec.cluster.config import HostSettings


def greet(name="h1", command="echo hello", dialer=None, **settings):
    stream = (dialer or Connector()).open(name, HostSettings(**settings), command)
    try:
        return (stream.receive(100).lstrip() or stream.receive(100)).lstrip()
    finally:
        stream.close()


def configure(ssh, text):
    """ssh takes known_hosts and keys from the account's home, whatever HOME says."""
    own = f"Host *\n  UserKnownHostsFile {ssh}/known_hosts\n  IdentityFile {ssh}/id_ed25519\n"
    (ssh / "config").write_text(f"{text}\n{(ssh / 'config').read_text()}{own}")
