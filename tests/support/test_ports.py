import subprocess
import sys

from tests.support.servers import free_port

# The given port is the first that it tries.
CHOOSES = """
import sys
from tests.support import servers
servers._unused_ports.append(int(sys.argv[1]))
print(servers.free_port())
"""


def test_a_port_that_one_process_was_given_goes_to_no_other_even_while_unused(pytestconfig):
    ours = free_port()
    theirs = subprocess.check_output([sys.executable, "-c", CHOOSES, str(ours)], cwd=pytestconfig.rootpath)
    assert int(theirs) != ours
