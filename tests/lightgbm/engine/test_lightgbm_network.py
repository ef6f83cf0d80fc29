import contextlib
import os
import socket
import stat

import pytest
from waiting import until

from raymesh.lightgbm._engine.network import _abort_sockets


@pytest.mark.parametrize("has_dialled", [True, False])
def test_a_socket_that_was_reset_is_aborted_too_and_no_other_is(has_dialled):
    """LightGBM would read nothing from it for ever."""

    def is_reset():
        with contextlib.suppress(OSError):
            ours.send(b"x")
            return False
        return True

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        ends = socket.create_connection(address), listener.accept()[0]
        ours, theirs = ends if has_dialled else ends[::-1]
        with ours:
            theirs.close()
            until(is_reset)
            _abort_sockets([address], ("127.0.0.1", 1) if has_dialled else address)
            assert not stat.S_ISSOCK(os.fstat(ours.fileno()).st_mode)
        assert stat.S_ISSOCK(os.fstat(listener.fileno()).st_mode)
