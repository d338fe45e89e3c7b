"""Compiles a client's own grammar in a process of its own, before the router or a stage does.

llguidance cannot be interrupted, and a small grammar can overflow its stack or keep it busy for minutes.
"""

import resource
import subprocess
import sys

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_CPU_SECONDS, _PATIENCE_SECONDS = 3, 60
_STACK_BYTES, _MEMORY_BYTES = 1 << 20, 512 << 20  # a stage's threads have more stack than this


def trial_error(grammar: str) -> str:
    """llguidance's message if it refuses the grammar, a plain one if it cannot bear it, or else nothing."""
    command = [sys.executable, "-P", __file__]
    try:
        result = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it did not compile within {_PATIENCE_SECONDS} s"
    if result.returncode > 0:
        raise RuntimeError(f"the trial of a grammar failed: {result.stderr.decode(errors='replace')}")
    if result.returncode < 0:  # a signal
        return f"it nests too deeply, or takes over {_CPU_SECONDS} s or {_MEMORY_BYTES >> 20} MiB to compile"
    return result.stdout.decode()


def _main() -> None:
    limits = {resource.RLIMIT_CPU: _CPU_SECONDS, resource.RLIMIT_STACK: _STACK_BYTES, resource.RLIMIT_CORE: 0}
    for kind, most in (limits | {resource.RLIMIT_DATA: _MEMORY_BYTES}).items():
        resource.setrlimit(kind, (most, most))
    grammar, quiet = sys.stdin.buffer.read().decode(), LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=quiet)
    matcher.compute_bitmask()
    sys.stdout.buffer.write(matcher.get_error().encode())


if __name__ == "__main__":
    _main()
