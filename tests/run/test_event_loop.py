"""The event loop that `finis run` makes."""

import asyncio
import socket

from finis._run.program import _new_event_loop


async def fault_of_a_closed_transport():
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    with theirs:
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_connection(asyncio.Protocol, sock=ours)
        transport.abort()
        await loop.sock_recv(theirs, 1)
    try:
        transport.write(b"the end of a handshake")
    except RuntimeError as error:
        return error


def test_tls_on_a_socket_that_has_just_closed_logs_no_traceback_and_other_faults_do(caplog):
    with asyncio.Runner(loop_factory=_new_event_loop) as runner:
        closed = runner.run(fault_of_a_closed_transport())
        for message, error in (
            ("Fatal error on SSL protocol", closed),
            ("Fatal error on SSL protocol", RuntimeError("a bug")),
            ("Exception in callback", closed),
        ):
            runner.get_loop().call_exception_handler({"message": message, "exception": error})
    logged = [(record.message, record.exc_info[1] is closed) for record in caplog.records]
    assert logged == [("Fatal error on SSL protocol", False), ("Exception in callback", True)]
