"""A tracker's process. It delivers the run's messages in order, and tries again when one fails."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import Any

from rltrain.support import processes
from rltrain.support.signals import STOPPING

CLIENTS = {"wandb": "weights_and_biases:Client", "mlflow": "ml_flow:Client"}
LONGEST_PAUSE, AFTER_A_KILL = 10, 60  # seconds


def main() -> None:
    for number in STOPPING:  # a scheduler signals every process, but the run has more to send
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)  # they were held back until now
    name = processes.read_order()
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()
    client = resolve_name(f"{__package__}.{CLIENTS[name]}")()
    method = None
    while method != "close":
        method, *arguments = inbox.get()
        _insist(getattr(client, method), arguments)
    os._exit(0)  # past the libraries' own threads


def _listen(inbox: SimpleQueue[Any]) -> None:
    for line in sys.stdin:
        if line.endswith("\n"):
            inbox.put(json.loads(line))
    # If the run was killed, it has not said so, and nothing else will end this process.
    inbox.put(["close", {"status": "stopped"}])
    time.sleep(AFTER_A_KILL)
    processes.kill_group(os.getpid())


def _insist(action: Any, arguments: list[Any]) -> None:
    pause = 1
    while True:
        try:
            return action(*arguments)
        except Exception:
            if pause == 1:
                traceback.print_exc()
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)


if __name__ == "__main__":
    main()
