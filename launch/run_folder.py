"""What a worker does with the run's folder for `persist`, with the worker's own credentials.

Usage: run_folder.py step MODEL_DIR          prints the latest checkpoint's step
       run_folder.py keep MODEL_DIR LOG      copies a log into the folder
"""

import socket
import sys

from etils import epath

from meshtrain.cli.environment import prepare_process
from meshtrain.paths import write_bytes

if __name__ == "__main__":
    prepare_process(cpu_devices=1)
    from meshtrain.training.storage.checkpoints import Checkpoints

    folder = epath.Path(sys.argv[2]).expanduser()
    if sys.argv[1] == "step":
        print(Checkpoints(folder / "checkpoints").latest_step)
    else:
        log = epath.Path(sys.argv[3]).read_bytes()
        write_bytes(folder / "worker-logs" / f"{socket.gethostname()}.txt", log)
