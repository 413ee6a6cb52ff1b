"""Builds the native core. All else about the package is in pyproject.toml."""

import os
import platform
import shlex
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("fusion_backend/native")
NANOBIND = Path(nanobind.source_dir()).parent

# Neither math flag changes a value: they only let sqrt and rounding be vectorised.
FLAGS = (
    "-std=c++20 -fPIC -fopenmp -fvisibility=hidden -ffunction-sections -fno-strict-aliasing "
    "-ffp-contract=fast -fno-math-errno -fno-trapping-math -DNDEBUG -Wall -Wextra"
)
BINDING_FLAGS = [
    "-O2",
    "-DNB_DOMAIN=fusion_backend",
    f"-isystem{sysconfig.get_path('include')}",
    f"-isystem{NANOBIND / 'include'}",
    f"-isystem{NANOBIND / 'ext/robin_map/include'}",
]
# The forms in which each kernel is compiled, from the least demanding to the most.
ISAS = {"portable": "-DFUSION_LANES=4"}
if platform.machine() == "x86_64":
    ISAS["avx2"] = "-DFUSION_LANES=8 -mavx2 -mfma -mf16c"
    ISAS["avx512"] = (
        "-DFUSION_LANES=16 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl"
    )


def sources(folder: str) -> list[Path]:
    return sorted((NATIVE / folder).glob("*.cpp"))


def units() -> list[tuple[str, Path, list[str]]]:
    """Each object's group, source and flags, in the order of linking.

    The order matters. Of the copies of an inline function or a template, a linker keeps the first,
    so no object can end up calling a copy that demands more of the CPU than it does itself.
    """
    found = [("nanobind", NANOBIND / "src/nb_combined.cpp", [*BINDING_FLAGS, "-w"])]
    found += [("python", source, BINDING_FLAGS) for source in sources("python")]
    found += [("core", source, ["-O2"]) for source in sources("core")]
    for isa, flags in ISAS.items():
        isa_flags = ["-O3", f"-DFUSION_ISA={isa}", *flags.split()]
        found += [(isa, source, isa_flags) for source in sources("kernels")]
    return found


def is_current(target: Path, command: list[str]) -> bool:
    """Whether this very command made `target`, and none of the files that it read is newer."""
    try:
        _, *inputs = shlex.split(target.with_suffix(".d").read_text().replace("\\\n", " "))
        return target.with_suffix(".command").read_text() == shlex.join(command) and all(
            os.path.getmtime(path) <= target.stat().st_mtime for path in inputs
        )
    except (OSError, ValueError):
        return False


class BuildNative(build_ext):
    """Compiles in parallel and incrementally, with flags of its own for each object."""

    def build_extension(self, extension: Extension) -> None:
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        extra_flags = shlex.split(os.environ.get("CXXFLAGS", ""))

        def compile_unit(unit: tuple[str, Path, list[str]]) -> str:
            group, source, flags = unit
            target = Path(self.build_temp, group, source.stem + ".o")
            command = [*compiler, *FLAGS.split(), f"-I{NATIVE}", *flags, *extra_flags]
            command += ["-MMD", "-c", str(source), "-o", str(target)]
            if self.force or not is_current(target, command):
                print(f"compiling {source.name} ({group})", flush=True)
                target.parent.mkdir(parents=True, exist_ok=True)
                subprocess.run(command, check=True)
                target.with_suffix(".command").write_text(shlex.join(command))
            return str(target)

        with ThreadPoolExecutor(self.parallel or min(os.cpu_count() or 1, 16)) as pool:
            objects = list(pool.map(compile_unit, units()))
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        link = [*compiler, "-shared", "-fopenmp", "-Wl,--gc-sections", *objects, "-o", str(library)]
        subprocess.run([*link, *shlex.split(os.environ.get("LDFLAGS", ""))], check=True)


setup(
    ext_modules=[Extension("fusion_backend.native._core", [str(NATIVE / "python/module.cpp")])],
    cmdclass={"build_ext": BuildNative},
    exclude_package_data={"": ["*.h", "*.cpp"]},
)
