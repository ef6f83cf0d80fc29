"""On macOS and Windows raymesh can be imported, and says that a mesh needs Linux."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

import raymesh
from raymesh._cli import main

# Takes away what either system lacks. Libraries are imported first, since each has its own build.
WITHOUT_LINUX = """
import ctypes, mmap, os, select, signal, socket, sys
import anyio, click, numpy, psutil, ray, ray.util.metrics, rich.progress, structlog

def remove(module, *prefixes):
    for name in dir(module):
        if name.startswith(prefixes):
            delattr(module, name)

def no_library(*_, **__):
    raise TypeError("there is no C library of that name")

def refuse_linux_files(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc", "/sys")):
        raise SystemExit(f"{arguments[0]} was read")

remove(os, "fork", "register_at_fork", "sched_", "memfd_", "geteuid", "killpg", "SPLICE", "sysconf")
remove(signal, "SIGRT", "SIGKILL", "SIGSTOP", "SIGCONT", "SIGUSR", "SIGCHLD")
remove(mmap, "MAP_", "MADV_", "PROT_")
remove(socket, "AF_UNIX", "SO_PEERCRED", "SCM_", "CMSG_", "MSG_NOSIGNAL", "TCP_USER", "TCP_INFO")
remove(select, "epoll", "poll", "POLL", "EPOLL")
sys.modules.update(fcntl=None, resource=None, termios=None, pwd=None, grp=None)
ctypes.CDLL = no_library
sys.addaudithook(refuse_linux_files)
sys.platform = "win32"

import raymesh
from raymesh import *
from raymesh import testing
from raymesh.transport import *
import raymesh._cli.bench, raymesh._cli.doctor, raymesh._cli.status

try:
    start()
except ConfigError as error:
    print(error)
"""


def test_the_public_names_load_without_anything_of_linux():
    done = subprocess.run([sys.executable, "-c", WITHOUT_LINUX], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "needs Linux" in done.stdout


@pytest.mark.parametrize("system", ["darwin", "win32"])
@pytest.mark.parametrize("name", ["start", "bench", "Cluster"])
def test_what_would_start_a_mesh_says_that_it_needs_linux(name, system, monkeypatch):
    start = getattr(raymesh.testing if name == "Cluster" else raymesh, name)
    monkeypatch.setattr(sys, "platform", system)
    with pytest.raises(raymesh.ConfigError, match=f"needs Linux.* is {system}"):
        start()


@pytest.mark.parametrize("command", ["bench", "doctor", "status"])
def test_the_commands_say_that_they_need_linux(command, monkeypatch):
    for name in ("start", "bench"):
        getattr(raymesh, name)  # Ray must be imported on the real system.
    monkeypatch.setattr("structlog.configure", lambda **_: None)
    monkeypatch.setattr(sys, "platform", "darwin")
    result = CliRunner().invoke(main, [command])
    assert result.exit_code == 1 and "needs Linux" in result.output
