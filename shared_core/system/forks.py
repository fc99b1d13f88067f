"""Keeping locks and per-process state usable across `fork`.

A forked child has a copy of every lock and only one thread. A lock that another thread held at that
moment would stay locked for ever, so the runtime makes all of its locks here.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable

register: Callable[..., None] = getattr(os, "register_at_fork", lambda **_: None)
"""`os.register_at_fork`, which does nothing on a system without `fork`."""

_registry_lock = threading.Lock()
_data_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()
_work_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()
_resets: "weakref.WeakKeyDictionary[object, Callable[..., None]]" = weakref.WeakKeyDictionary()
_never_freed: "weakref.WeakSet[object]" = weakref.WeakSet()
_held_for_fork: list[threading.Lock] = []


def data_lock() -> threading.Lock:
    """Make a lock for a short update of shared data. A fork waits until the update is complete.

    Code that holds it must not take or make another lock, call a model, or wait for anything.
    """
    with _registry_lock:
        _data_locks.add(lock := threading.Lock())
    return lock


def work_lock() -> threading.Lock:
    """Make a lock for long work, such as a load. A fork does not wait, and the child unlocks it."""
    with _registry_lock:
        _work_locks.add(lock := threading.Lock())
    return lock


def reset_in_child(method: Callable[[], None]) -> None:
    """Call a bound method in each forked child, for as long as the method's object lives.

    An object can have only one such method.
    """
    with _registry_lock:
        _resets[method.__self__] = method.__func__  # type: ignore[attr-defined]


def never_free_in_child(native_object: object) -> None:
    """Keep a forked child's copy of an object alive, even as the child's interpreter exits."""
    with _registry_lock:
        _never_freed.add(native_object)


def _before_fork() -> None:
    _registry_lock.acquire()
    _held_for_fork.extend(_data_locks)
    for lock in _held_for_fork:
        lock.acquire()


def _release_held_locks() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()
    _registry_lock.release()


def _after_fork_in_child() -> None:
    _release_held_locks()
    for native_object in _never_freed:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(native_object))
    for lock in _work_locks:
        # Reinitialise every lock, as the standard library does. Testing `locked()` first would
        # miss a thread that has acquired the lock and is still waiting for the GIL.
        lock._at_fork_reinit()  # type: ignore[attr-defined]
    for owner, reset in list(_resets.items()):
        reset(owner)


register(
    before=_before_fork, after_in_parent=_release_held_locks, after_in_child=_after_fork_in_child
)
