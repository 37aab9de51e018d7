"""How the test tells every pod that the upgrade is over: the Service `gate` starts to answer."""

import socket


def is_open():
    try:
        socket.create_connection(("gate", 8000), timeout=2).close()
    except OSError:
        return False
    return True
