"""The script that `sandbox` starts. It limits itself, runs a program and its tests, and reports those that pass."""

import ast
import collections
import contextlib
import ctypes
import errno
import json
import math
import operator
import os
import resource
import site
import struct
import sys
import types
from typing import Any

# By machine: its name in seccomp, and the system calls that start a process or thread.
FORKS = {"x86_64": (0xC000003E, (56, 57, 58, 435)), "aarch64": (0xC00000B7, (220, 435))}
SIGNAL_AT_PARENTS_END, KILL = 1, 9
GUARD = "__compared__"


def limit(job: dict[str, Any]) -> None:
    for kind, most in (
        (resource.RLIMIT_AS, job["memory"] if sys.platform == "linux" else resource.RLIM_INFINITY),
        (resource.RLIMIT_FSIZE, job["file_bytes"]),
        (resource.RLIMIT_NOFILE, 32),
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_NPROC, 0),
    ):
        resource.setrlimit(kind, (most, most))
    # For when the parent is slow to end it: SIGXCPU, and a second later SIGKILL.
    resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(job["seconds"]) + 1, math.ceil(job["seconds"]) + 2))
    if sys.platform == "linux":
        # Its parent keeps the time, and may itself be ended first.
        ctypes.CDLL(None).prctl(SIGNAL_AT_PARENTS_END, ctypes.c_ulong(KILL))
    if sys.platform == "linux" and os.uname().machine in FORKS:
        forbid_forks(*FORKS[os.uname().machine])


def forbid_forks(machine: int, calls: tuple[int, ...]) -> None:
    """With a seccomp filter, because RLIMIT_NPROC does not bind root."""
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    refuse, allow = (answer, 0, 0, 0x00050000 | errno.EPERM), (answer, 0, 0, 0x7FFF0000)
    rules = [(load, 0, 0, 4), (if_equal, 1, 0, machine), refuse, (load, 0, 0, 0), (if_at_least, 0, 1, 2**30), refuse]
    rules += [*(rule for call in calls for rule in ((if_equal, 0, 1, call), refuse)), allow]
    table = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    prctl, zero = ctypes.CDLL(None, use_errno=True).prctl, ctypes.c_ulong(0)
    no_new_privileges, set_seccomp, by_filter = 38, 22, ctypes.c_ulong(2)
    program = struct.pack("HP", len(rules), ctypes.addressof(table))
    if prctl(no_new_privileges, ctypes.c_ulong(1), zero, zero, zero) or prctl(
        set_seccomp, by_filter, program, zero, zero
    ):
        raise OSError(ctypes.get_errno(), "seccomp is not available")


def compared(value: Any, depth: int = 8) -> Any:
    """Refuses an object that says it equals, precedes, follows or contains something that it has never met."""
    if type(value) in (bool, int, float, str, bytes, types.NoneType):
        return value
    if isinstance(value, list | tuple | set | frozenset | dict | collections.deque) and depth:
        for inner in (*value, *value.values()) if isinstance(value, dict) else value:
            compared(inner, depth - 1)
    if type(value) in (list, tuple, set, frozenset, dict, range):
        return value
    claims: list[Any] = [operator.eq, operator.lt, operator.le, operator.gt, operator.ge]
    for claim in [*claims, operator.contains] if hasattr(value, "__contains__") else claims:
        rigged = False
        with contextlib.suppress(Exception):
            rigged = bool(claim(value, object()))
        assert not rigged
    return value


def guarded(test: str) -> types.CodeType:
    """With each side of a comparison, and each argument of a method such as `assertEqual`, put through `compared`."""

    def guard(value: ast.expr) -> ast.expr:
        return value if isinstance(value, ast.Starred) else ast.Call(ast.Name(GUARD, ast.Load()), [value], [])

    tree = ast.parse(test)
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Compare):
            node.left, *node.comparators = map(guard, (node.left, *node.comparators))
        elif isinstance(node, ast.Expr) and ast.unparse(node).startswith("unittest.main("):
            node.value = ast.Constant(None)  # It would exit, and look for the classes in this script.
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").startswith("assert"):
            node.args = list(map(guard, node.args))
    return compile(ast.fix_missing_locations(tree), "<test>", "exec")


def run_test(test: types.CodeType, names: dict[str, Any]) -> None:
    """And then the test functions and classes that it defines."""
    before = dict(names)
    exec(test, names)
    for name, value in list(names.items()):
        if value is before.get(name) or getattr(value, "__module__", None) != names["__name__"]:
            continue
        if (
            isinstance(value, type)
            and "unittest" in sys.modules
            and issubclass(value, sys.modules["unittest"].TestCase)
        ):
            sys.modules["unittest"].defaultTestLoader.loadTestsFromTestCase(value).debug()
        elif isinstance(value, type) and name.startswith("Test"):
            for method in (method for method in dir(value) if method.startswith("test")):
                getattr(value(), method)()
        elif name.startswith("test") and isinstance(value, types.FunctionType):
            code = value.__code__
            if code.co_argcount == len(value.__defaults__ or ()):
                value()


def main() -> None:
    with open(int(sys.argv[1]), encoding="utf-8") as file:
        job = json.load(file)
    report, write, sys.argv = int(sys.argv[2]), os.write, ["solution.py"]
    tests = [(guarded(test), key.encode()) for test, key in job.pop("tests")]
    sys.path += job["paths"]
    site.setquit()
    limit(job)
    write(report, b"started\n")
    module = types.ModuleType("solution" if tests else "__main__")
    kept = sys.modules.get(module.__name__)  # noqa: F841  This script's own globals must outlive its name.
    sys.modules[module.__name__] = module
    exec(compile(job["program"], "solution.py", "exec"), vars(module))
    for test, key in tests:
        with contextlib.suppress(BaseException):
            vars(module)[GUARD] = compared
            run_test(test, vars(module))
            write(report, key)


if __name__ == "__main__":
    main()
