"""What LLVM knows about this machine's CPU."""

from llvmlite import binding


def name() -> str:
    """Return LLVM's name for the CPU, such as "znver3"."""
    return str(binding.get_host_cpu_name())


def features() -> list[str]:
    """Return the instruction sets that the CPU has, sorted."""
    return sorted(feature for feature, has in binding.get_host_cpu_features().items() if has)
