"""Tests ssh_config options against a real sshd, with the system's ssh as the reference."""

import contextlib
import getpass
import re
import socket
import subprocess
import threading

import pytest

from dlctl.backends.connector import Connector
from dlctl.errors import HostError
from dlctl.spec.cluster.config import HostSettings
from dlctl.transport.process import ProcessStream
from dlctl.transport.ssh import config as ssh_config
from dlctl.transport.ssh.destination import resolve
from tests.support import wait_until
from tests.support.sshd import OPENSSH, free_port, make_key
from tests.transport.logins import configure, run_on_host

pytestmark = pytest.mark.skipif(not OPENSSH, reason="needs OpenSSH")
HELLO = b"hello\n"


def ssh_logs_in(ssh, name="h1"):
    command = ["ssh", "-F", ssh / "config", "-oBatchMode=yes", name, "exit"]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def client_used(name="h1"):
    with contextlib.closing(Connector().open(name, HostSettings(), "cat")) as stream:
        return "openssh" if isinstance(stream, ProcessStream) else "paramiko"


def revocation_list(ssh, form, key):
    (ssh / "revoked.pub").write_text(f"# lost in May\n{key}\n")
    if form == "text":
        return ssh / "revoked.pub"
    subprocess.run(["ssh-keygen", "-qkf", ssh / "krl", ssh / "revoked.pub"], check=True)
    return ssh / "krl"


@pytest.mark.parametrize("form", ["text", "krl"])
@pytest.mark.parametrize("name", ["h1", "outer", "inner"])
def test_revoked_host_keys_hold_for_a_host_and_its_jump_hosts(ssh_lab, ssh, name, form):
    revoked = ssh_lab.servers[name]
    path = revocation_list(ssh, form, revoked.host_keys["ed25519"])
    lines = f"Host {name}\n RevokedHostKeys {path}\nHost h1\n ProxyJump outer,inner\n"
    configure(ssh, lines + "Host *\n StrictHostKeyChecking no\n LogLevel QUIET")
    logins = revoked.logins
    assert not ssh_logs_in(ssh)
    with pytest.raises(HostError, match=f"is revoked in {path}"):
        run_on_host(connector=Connector(accept_new_keys=True))
    assert revoked.logins == logins


def test_a_list_that_revokes_other_keys_lets_the_host_in_and_a_missing_one_does_not(ssh):
    # No `configure`: the system's ssh must find the keys and known_hosts under $HOME.
    path = revocation_list(ssh, "krl", make_key(ssh / "other"))
    with (ssh / "config").open("a") as config:
        config.write(f"Host h1\n ProxyJump outer\nHost *\n RevokedHostKeys {path}\n")
    assert run_on_host() == HELLO
    path.unlink()
    with pytest.raises(HostError, match="cannot read the RevokedHostKeys file"):
        run_on_host()


@pytest.mark.parametrize("name", ["h1", "outer"])
def test_the_system_config_revokes_keys_wherever_home_is(ssh_lab, ssh, monkeypatch, name):
    path = revocation_list(ssh, "text", ssh_lab.servers[name].host_keys["ed25519"])
    (ssh / "system").write_text(f"RevokedHostKeys {path}\n")
    monkeypatch.setattr(ssh_config, "SYSTEM_CONFIG", ssh / "system")
    configure(ssh, "Host h1\n ProxyJump outer")
    with pytest.raises(HostError, match="is revoked"):
        run_on_host()


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("outer", "StrictHostKeyChecking no\nHost h1\n ProxyJump outer"),
        ("h1", "NoHostAuthenticationForLocalhost yes"),
        ("h1", "UserKnownHostsFile {ssh}/config .ssh/known_hosts\nStrictHostKeyChecking no"),
    ],
)
def test_no_option_lets_a_key_marked_revoked_in(ssh_lab, ssh, monkeypatch, transport, name, lines):
    monkeypatch.chdir(ssh.parent)
    revoked = ssh_lab.servers[name]
    configure(ssh, lines.format(ssh=ssh))
    with (ssh / "known_hosts").open("a") as known_hosts:
        known_hosts.write(f"@revoked * {revoked.host_keys['ed25519']}\n")
    logins = revoked.logins
    with pytest.raises(HostError, match="is revoked"):
        run_on_host(transport=transport)
    assert revoked.logins == logins


def test_a_key_revoked_without_the_port_is_not_added_as_new(server, ssh):
    (ssh / "known_hosts").write_text(f"@revoked 127.0.0.1 {server.host_keys['ed25519']}\n")
    with pytest.raises(HostError, match="is revoked"):
        run_on_host(connector=Connector(accept_new_keys=True))


def test_known_hosts_command_can_trust_and_revoke_a_key(server, ssh):
    configure(ssh, f"KnownHostsCommand /bin/cat {ssh}/listed")
    (ssh / "known_hosts").rename(ssh / "listed")
    assert ssh_logs_in(ssh)
    assert run_on_host() == HELLO
    (ssh / "listed").rename(ssh / "known_hosts")
    (ssh / "listed").write_text(f"@revoked * {server.host_keys['ed25519']}\n")
    assert not ssh_logs_in(ssh)
    with pytest.raises(HostError, match="is revoked"):
        run_on_host()


@pytest.mark.parametrize(
    ("lines", "client"),
    [
        ("AddressFamily inet", "paramiko"),
        ("HostKeyAlgorithms -rsa*\nCiphers aes256-gcm@openssh.com", "paramiko"),
        ("Ciphers chacha20-poly1305@openssh.com", "openssh"),
        ("BindAddress 127.0.0.1", "openssh"),
        ("SetEnv A=1\nSessionType none\nStdinNull yes\nForkAfterAuthentication yes", "openssh"),
        ("Host h1\n ProxyJump %r@outer", "paramiko"),
        ("Host h1\n ProxyJump outer\nHost outer\n MACs umac-128@openssh.com", "openssh"),
    ],
)
def test_a_host_goes_to_openssh_only_if_paramiko_lacks_an_option(ssh, lines, client):
    configure(ssh, lines)
    assert client_used() == client
    assert run_on_host(command="echo hello; cat") == HELLO


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("AddressFamily inet6", "does not resolve with AddressFamily inet6"),
        ("HostKeyAlgorithms rsa-sha2-512", "host key has changed"),
        ("HostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com", "no matching host key type"),
        ("HostKeyAlgorithms ecdsa-sha2-nistp521", "no matching host key type"),
        ("Ciphers aes128-cbc", "no matching cipher"),
        ("MACs hmac-md5\nCiphers aes128-ctr", "no matching MAC"),
        ("PubkeyAcceptedAlgorithms rsa-sha2-512", "PubkeyAcceptedAlgorithms .* rules out"),
        ("PubkeyAuthentication no", "(?s)Permission denied.*PubkeyAuthentication"),
        ("PreferredAuthentications password", "(?s)Permission denied.*PreferredAuthentications"),
    ],
)
def test_what_keeps_ssh_out_keeps_dlctl_out(server, ssh, lines, expected):
    configure(ssh, lines)
    logins = server.logins
    assert not ssh_logs_in(ssh)
    with pytest.raises(HostError, match=expected):
        run_on_host()
    assert server.logins == logins


@pytest.mark.parametrize("has_ssh", [True, False])
def test_host_key_algorithms_choose_the_key_and_its_size_is_checked(
    server, ssh, monkeypatch, has_ssh
):
    configure(ssh, "Host *\n HostKeyAlgorithms -ssh-ed25519*,ecdsa*")
    (ssh / "known_hosts").write_text("")
    if not has_ssh:
        monkeypatch.setenv("PATH", "/nowhere")
    assert run_on_host(connector=Connector(accept_new_keys=True)) == HELLO
    assert (ssh / "known_hosts").read_text() == f"{server.known_as} {server.host_keys['rsa']}\n"
    configure(ssh, "Host *\n RequiredRSASize 3072")
    with pytest.raises(HostError, match="has only 2048 bits"):
        run_on_host()


@pytest.mark.parametrize(
    "line", ["RevokedHostKeys /x", "KnownHostsCommand /x", "KexAlgorithms sntrup761x25519-sha512"]
)
def test_without_ssh_such_an_option_is_refused_by_name(ssh, monkeypatch, line):
    configure(ssh, f"Host h1\n ProxyJump outer\nHost outer\n {line}")
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(HostError, match=f"h1: .*{line.split()[0]}.* jump host outer.* needs"):
        run_on_host()


def test_connect_timeout(ssh, transport):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        configure(ssh, f"Host h1\n ConnectTimeout 1\n Port {silent.getsockname()[1]}")
        destination = resolve("h1", HostSettings())
        with pytest.raises(HostError, match=r"in 1 s|timed out"):
            run_on_host(transport=transport)
    assert destination.connect_seconds == 1
    configure(ssh, "Host h1\n ConnectTimeout 2m")
    assert resolve("h1", HostSettings()).connect_seconds == 120


def test_connection_attempts_wait_for_a_server_that_is_starting(server, ssh):
    configure(ssh, "ConnectionAttempts 30")
    server.stop()
    (starting := threading.Timer(0.5, server.start)).start()
    try:
        assert run_on_host() == HELLO
    finally:
        starting.join()


@pytest.mark.parametrize("has_ssh", [True, False])
def test_the_connection_hash_names_the_key_that_ssh_uses(server, ssh, monkeypatch, has_ssh):
    configure(ssh, f"Host h1\n IdentityFile {ssh}/key-%C\n ControlPath /%C")
    shown = subprocess.check_output(["ssh", "-GT", "-F", ssh / "config", "h1"], text=True)
    (ssh / "id_ed25519").rename(ssh / f"key-{re.search('controlpath /(.*)', shown)[1]}")
    assert ssh_logs_in(ssh)
    if not has_ssh:
        monkeypatch.setenv("PATH", "/nowhere")
    assert run_on_host(user=getpass.getuser(), ssh_port=server.port) == HELLO
    other = resolve("h1", HostSettings(ssh_port=free_port()))
    assert not other.identity_files[0].exists(), "the hash covers the spec's port"


def test_an_open_control_master_is_used_when_no_key_is_accepted(ssh, tmp_path_factory):
    path = tmp_path_factory.mktemp("m") / "s"
    configure(ssh, f"ControlPath {path}")
    with subprocess.Popen(["ssh", "-F", ssh / "config", "-MN", "h1"]) as master:
        try:
            wait_until(path.exists)
            assert client_used() == "paramiko"
            (ssh / "id_ed25519").unlink()
            assert run_on_host() == HELLO
        finally:
            master.kill()
