"""A stdio server that does what a call's arguments say. Any other line it sends back as it came."""

import json
import os
import signal
import subprocess
import sys
import time

out = sys.stdout.buffer
for line in sys.stdin.buffer:
    try:
        request = json.loads(line)
        orders = request["params"]["arguments"]
    except (ValueError, LookupError, TypeError):
        out.write(line)
        out.flush()
        continue
    text = "x" * orders.get("size", 0)
    if orders.get("stubborn"):  # it outlives its input and SIGTERM, and so does a process that it starts
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        text = f"{os.getpid()} {subprocess.Popen(['sleep', '60']).pid}"
    if orders.get("trap"):
        signal.signal(orders["trap"], lambda number, _: os._exit(number + 40))
    for _ in range(orders.get("times", 1)):
        out.write(orders.get("write", "").encode())
    out.flush()
    sys.stderr.write(orders.get("log", ""))
    if "exit" in orders:
        sys.exit(orders["exit"])
    time.sleep(orders.get("sleep", 0))
    if not orders.get("silent"):
        result = {"content": [{"type": "text", "text": orders.get("error", text)}], "isError": "error" in orders}
        out.write(json.dumps({"result": result, "jsonrpc": "2.0", "id": request["id"]}).encode() + b"\n")
        out.flush()
    if orders.get("stubborn"):
        time.sleep(60)
