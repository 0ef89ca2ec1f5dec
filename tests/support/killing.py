import subprocess
import sys
import time
from pathlib import Path

import psutil


def kill_once(pattern, *arguments):
    """Run the command, and send it SIGKILL as soon as a file matches. Returns the processes that it had started."""
    with subprocess.Popen([Path(sys.executable).with_name("prefloop"), *arguments]) as command:
        while not list(Path().glob(pattern)):
            assert command.poll() is None
            time.sleep(0.02)
        children = psutil.Process(command.pid).children(recursive=True)
        command.kill()
    assert command.returncode == -9
    return children
