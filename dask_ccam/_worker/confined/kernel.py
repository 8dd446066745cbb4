"""Have Linux kill this process at its first attempt to change anything outside itself.

A refusal is never an error, which the code under it could swallow. Call `lock_in` only in a fresh fork.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import resource
import signal
import stat
import termios
from pathlib import Path

import pyseccomp as seccomp

# They compute, wait, look, or concern only this process.
_HARMLESS = """
    brk mremap munmap mprotect madvise mincore mlock munlock mbind get_mempolicy set_mempolicy membarrier
    futex futex_waitv rseq set_robust_list set_tid_address arch_prctl prctl exit exit_group restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigtimedwait sigaltstack setitimer getitimer alarm pause
    nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times getrusage getrandom
    sched_yield sched_getaffinity sched_getparam sched_getscheduler sched_get_priority_max
    sched_get_priority_min getpriority getcpu getrlimit uname sysinfo capget
    getpid gettid getppid getpgrp getpgid getsid getuid geteuid getgid getegid getgroups getresuid getresgid
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getcwd
    getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr getdents getdents64 fadvise64 readahead
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
    pipe pipe2 eventfd eventfd2 socket socketpair
"""
_READING = "read readv pread64 preadv preadv2 lseek dup"
_WRITING = "write writev pwrite64 pwritev pwritev2"
_ON_OWN_SOCKETS = "recvfrom recvmsg getsockname getpeername getsockopt setsockopt shutdown"
_ABSENT = "clone3 openat2 io_uring_setup"  # their arguments are out of a filter's sight; callers fall back
_OPENS_FOR_WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_QUESTIONS = (termios.TCGETS, 0x802C542A, termios.TIOCGWINSZ, termios.FIONREAD)  # the second is TCGETS2
_SETTINGS = (termios.FIONBIO, termios.FIOCLEX, termios.FIONCLEX)
_FLAGS = (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL)
_CLONE_THREAD = 0x10000
_PR_SET_PDEATHSIG = 1
_LOW_BITS = 0xFFFFFFFF  # of an `int` argument; the others are arbitrary
FUTEX = seccomp.resolve_syscall(seccomp.Arch.NATIVE, "futex")
MAX_KEPT_FILES = 256  # a filter's length is limited

_libc = ctypes.CDLL(None, use_errno=True)


def lock_in(ways_out: list[int], parent: int) -> list[int]:
    """Returns the new numbers of `ways_out`, the descriptors through which anything can still leave."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    # A limit of one byte keeps a core dump from a handler too, as 0 does not.
    limit = 1 if resource.getrlimit(resource.RLIMIT_CORE)[1] else 0
    resource.setrlimit(resource.RLIMIT_CORE, (limit, limit))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    own_from = max(map(int, os.listdir("/proc/self/fd"))) + 1
    ways_out = [fcntl.fcntl(way_out, fcntl.F_DUPFD, own_from) for way_out in ways_out]
    readable = _part_from_descriptors(own_from)
    _protect_shared_memory()
    _filter(own_from, readable).load()
    return ways_out


def flush_c_streams() -> None:
    _libc.fflush(None)


def _part_from_descriptors(own_from: int) -> list[int]:
    """Give every inherited file an offset of its own, and put /dev/null at every other number.

    Numbers stay taken, so that a handle which a library has kept never comes to mean another file.
    """
    readable: list[int] = []
    nothing = fcntl.fcntl(os.open(os.devnull, os.O_RDWR), fcntl.F_DUPFD, own_from)
    for number in range(own_from):
        try:
            if number > 2 and len(readable) < MAX_KEPT_FILES and _reopen(number):
                readable.append(number)
                continue
        except OSError:
            pass
        os.dup2(nothing, number)
    return readable


def _reopen(number: int) -> bool:
    status = os.fstat(number)
    if stat.S_ISCHR(status.st_mode):
        return status.st_rdev == os.stat("/dev/urandom").st_rdev
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return False
    fresh = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
    os.lseek(fresh, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(fresh, number)
    os.close(fresh)
    return True


def _protect_shared_memory() -> None:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions = line.split(maxsplit=2)[:2]
        if permissions[1::2] == b"ws":
            start, end = (int(address, 16) for address in span.split(b"-"))
            if _libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ):
                raise OSError(ctypes.get_errno(), "shared memory cannot be protected")


def _filter(own_from: int, readable: list[int]) -> seccomp.SyscallFilter:
    """Threads inherit it, and a fork has none yet. Descriptors below `own_from` are the worker's."""
    rules = seccomp.SyscallFilter(seccomp.KILL_PROCESS)

    def allow(calls: str, *conditions: seccomp.Arg, action: int = seccomp.ALLOW) -> None:
        for call in calls.split():
            if (number := seccomp.resolve_syscall(seccomp.Arch.NATIVE, call)) >= 0:
                rules.add_rule(action, number, *conditions)

    def equal(position: int, value: int, mask: int = _LOW_BITS) -> seccomp.Arg:
        return seccomp.Arg(position, seccomp.MASKED_EQ, mask, value)

    def own(position: int = 0) -> seccomp.Arg:
        return seccomp.Arg(position, seccomp.GE, own_from)

    standard = seccomp.Arg(0, seccomp.LE, 2)
    allow(_HARMLESS)
    allow(_ABSENT, action=seccomp.ERRNO(errno.ENOSYS))
    allow("clone", equal(0, _CLONE_THREAD, _CLONE_THREAD))
    allow("prlimit64 sched_setaffinity", equal(0, 0))
    allow("open", equal(1, 0, _OPENS_FOR_WRITING))
    allow("openat", equal(2, 0, _OPENS_FOR_WRITING))
    allow(f"{_READING} {_WRITING} {_ON_OWN_SOCKETS} fcntl close", own())
    allow("dup2 dup3", own(), own(1))
    allow(f"{_READING} {_WRITING}", standard)
    for number in readable:
        allow(_READING, seccomp.Arg(0, seccomp.EQ, number))
    allow("close", seccomp.Arg(0, seccomp.LT, own_from), action=seccomp.ERRNO(0))
    allow("sendto", own(), seccomp.Arg(4, seccomp.EQ, 0))  # to no address: an event loop wakes itself
    for command in _FLAGS:
        allow("fcntl", seccomp.Arg(0, seccomp.LT, own_from), equal(1, command))
    for request in (*_QUESTIONS, *_SETTINGS):
        allow("ioctl", equal(1, request))
    allow("flock", equal(1, 0, fcntl.LOCK_EX))
    allow("mmap", equal(2, 0, mmap.PROT_WRITE))
    allow("mmap", equal(3, 0, mmap.MAP_SHARED))
    allow("mmap", equal(3, mmap.MAP_ANONYMOUS, mmap.MAP_ANONYMOUS))
    return rules
