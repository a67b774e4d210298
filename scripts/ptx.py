"""Compiles the kernels to the PTX that the library, its examples and its tests ship.

Run it through `scripts/ptx`, which installs the oldest supported NVRTC: a driver refuses PTX that
is newer than itself. With `--check` it changes nothing, and fails if the PTX is out of date.
"""

import ctypes
import sys
import sysconfig
from pathlib import Path

CRATE = Path(__file__).resolve().parent.parent / "crates/graphfuse"
KERNELS = CRATE / "kernels"
LIBRARIES = Path(sysconfig.get_paths()["purelib"]) / "nvidia/cuda_nvrtc/lib"
OPTIONS = ["--std=c++17", "-default-device", f"--include-path={KERNELS}"]
# Those that need more than 6.0: for a large argument, and for the tests of clusters and programmatic launch.
CAPABILITIES = {"wide": 70, "hopper": 90}


def output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


def compile_to_ptx(source: Path, options: list[str]) -> str:
    nvrtc = ctypes.CDLL(str(LIBRARIES / "libnvrtc.so.12"))
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    flags = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), flags)
    log = output(nvrtc, program, "ProgramLog")
    if status or log:
        sys.exit(log or f"NVRTC failed on {source.name} with status {status}")
    return output(nvrtc, program, "PTX")


def main() -> None:
    for source in sorted(CRATE.rglob("*.cu")):
        options = [f"--gpu-architecture=compute_{CAPABILITIES.get(source.stem, 60)}", *OPTIONS]
        ptx, target = compile_to_ptx(source, options), source.with_suffix(".ptx")
        if "--check" not in sys.argv:
            target.write_text(ptx)
        elif not target.exists() or target.read_text() != ptx:
            sys.exit(f"{target.name} does not match {source.name}: run scripts/ptx")
        print(f"{target.name} matches {source.name}")


if __name__ == "__main__":
    main()
