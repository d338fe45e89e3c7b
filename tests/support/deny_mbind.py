"""Runs a command with the NUMA placement calls denied, as a container's default seccomp profile does."""

import ctypes
import errno
import os
import platform
import struct
import sys

# mbind, set_mempolicy, get_mempolicy, migrate_pages and move_pages
DENIED = {"x86_64": (237, 238, 239, 256, 279), "aarch64": (235, 237, 236, 238, 239)}[platform.machine()]
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL_WITH = 0x7FFF0000, 0x00050000
PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, MODE_FILTER = 38, 22, 2


def main():
    program = [
        (LOAD_NUMBER, 0, 0, 0),
        *((JUMP_IF_EQUAL, len(DENIED) - i, 0, number) for i, number in enumerate(DENIED)),
        (RETURN, 0, 0, ALLOW),
        (RETURN, 0, 0, FAIL_WITH | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert libc.prctl(PR_SET_SECCOMP, MODE_FILTER, struct.pack("HP", len(program), ctypes.addressof(code))) == 0
    assert (libc.syscall(DENIED[0], 0, 0, 0, 0, 0, 0), ctypes.get_errno()) == (-1, errno.EPERM)
    os.execv(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
