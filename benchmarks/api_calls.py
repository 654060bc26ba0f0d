"""Prints the seconds of each call in one process: api_calls.py FUNCTION FILE KEYWORDS_JSON."""

import json
import sys
import time

if __name__ == "__main__":
    function_name, workload, calls = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    start = time.perf_counter()
    import memrepro

    for keywords in calls:
        assert getattr(memrepro, function_name)(workload, **keywords).peak_bytes
        print((end := time.perf_counter()) - start)
        start = end
