"""Which processor this is, and what the rules for kernels know of it."""

import functools
import platform
from pathlib import Path

from fusion_backend import native

_ZEN_3_TO_5 = {("AuthenticAMD", "25"), ("AuthenticAMD", "26")}
_ICE_LAKE = {("GenuineIntel", "6", "106"), ("GenuineIntel", "6", "108")}


@functools.cache
def identity() -> tuple[str, ...]:
    """Its vendor, family and model, and then its name, which a virtual machine may make up."""
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        return (platform.processor(),)
    fields = {name.strip(): text.strip() for name, _, text in (x.partition(":") for x in lines)}
    names = ("vendor_id", "cpu family", "model", "model name", "CPU implementer", "CPU part")
    return tuple(fields[name] for name in names if name in fields)


def features() -> set[str]:
    """Those of `native.cpu_features`, and these:

    measured      the rules were measured on such a processor
    idle_adders   it adds beside its FMA units, and has the registers to make use of that
    """
    found, is_zen = set(native.cpu_features()), identity()[:2] in _ZEN_3_TO_5
    if is_zen or identity()[:3] in _ICE_LAKE:
        found.add("measured")
    if is_zen and "avx512" in found:
        found.add("idle_adders")
    return found
