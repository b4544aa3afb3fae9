"""Types at an interactive bash, starting each job with the words in the arguments."""

import os
import pty
import select
import signal
import sys
import time

pid, terminal = pty.fork()
if pid == 0:
    # A test run that was started in the background ignores it, and would pass that on.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execvpe("bash", ["bash", "--norc", "--noediting", "-i"], {**os.environ, "PS1": "prompt> ", "HISTFILE": ""})
unread = b""


def type_and_expect(keys, text):
    global unread
    os.write(terminal, keys.encode())
    deadline = time.monotonic() + 10
    while text.encode() not in unread:
        ready, _, _ = select.select([terminal], [], [], max(0, deadline - time.monotonic()))
        assert ready, f"after {keys!r}, expected {text!r} in {unread!r}"
        unread += os.read(terminal, 4096)
    unread = unread.split(text.encode(), 1)[1]


prefix = " ".join(sys.argv[1:])
type_and_expect("", "prompt> ")
type_and_expect(f"{prefix} sh -c 'test -t 0 && echo up-$((1+1)) && exec sed -u s/^/got-/'\n", "up-2")
type_and_expect("one\n", "got-one")
type_and_expect("\x1a", "Stopped")
type_and_expect("echo shell-$((1+2))\n", "shell-3")
type_and_expect("fg\n", "sed -u")
type_and_expect("two\n", "got-two")
type_and_expect("\x03", "prompt> ")
type_and_expect("echo status-$?\n", "status-130")

# A command that handles Ctrl-C gets it once, and goes on.
counter = '$| = 1; $SIG{INT} = sub { print "int-", ++$n, "\\n" }; print "up-", 4, "\\n"; <STDIN>; sleep 1; exit 40 + $n'
type_and_expect(f"{prefix} perl -e '{counter}'\n", "up-4")
type_and_expect("\x03", "int-1")
type_and_expect("\n", "prompt> ")
type_and_expect("echo status-$?\n", "status-41")
os.write(terminal, b"exit\n")
os.waitpid(pid, 0)
print("done")
