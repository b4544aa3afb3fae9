"""Runs a command on a pseudo-terminal, presses one key at each prompt, and prints the screen.

Usage: press_keys.py PROMPT KEYS COMMAND...
"""

import os
import pty
import sys

prompt, keys, *command = sys.argv[1:]
pid, terminal = pty.fork()
if pid == 0:
    os.execv(command[0], command)


def read() -> bytes:
    try:
        return os.read(terminal, 4096)
    except OSError:  # Linux reports a closed terminal as an error.
        return b""


screen, pressed = b"", 0
while output := read():
    screen += output
    if screen.count(prompt.encode()) > pressed:
        os.write(terminal, keys[pressed].encode())
        pressed += 1
sys.stdout.buffer.write(screen)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
