"""Ports, and the network namespace that keeps other people's proxies to loopback."""

import os
import socket
import subprocess
import sys


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def has_only_loopback():
    """The kernel gives every namespace its idle tunnel devices too."""
    return all(name.startswith(("lo", "sit", "tunl", "ip6tnl")) for _, name in socket.if_nameindex())


def keep_to_loopback():
    """Start this program again in a network namespace that has no other interface."""
    if not has_only_loopback():
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", sys.executable, *sys.orig_argv[1:]])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
