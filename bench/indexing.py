"""Indexes what a gateway has not indexed yet, and prints the CPU seconds that this took.

A gateway would do the same once it is idle and enough requests have come. The rig runs this file with that gateway's
own Python, so that each version is charged for its own code.
"""

import sys
import time
from importlib.util import find_spec
from pathlib import Path

from gateway.audit.search.building import catch_up

database = Path(sys.argv[1])
if find_spec("gateway.db"):
    from gateway.db import connect

    opening = connect(database, "write")
else:  # version 0.2.0
    from gateway.audit.opening import open_index

    opening = open_index(database)

with opening as index:
    began = time.process_time()
    catch_up(index, is_eager=True)
    print(time.process_time() - began)
