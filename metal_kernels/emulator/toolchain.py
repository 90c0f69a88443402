"""Drives the clang in the `ziglang` wheel, and caches what it builds."""

import contextlib
import functools
import hashlib
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import ziglang

_HERE = Path(__file__).parent
_HEADERS = _HERE / "include"
_ZIG = Path(ziglang.__file__).with_name("zig")

_CODE = ("-fPIC", "-fvisibility=hidden", "-fno-stack-protector")
# C++ for OpenCL is the one dialect of clang that enforces address spaces as Metal does.
_DIALECT = (
    *("-cl-std=clc++2021", "-cl-no-stdinc", "-fdeclspec", "-fsigned-char"),
    *("-Xclang", "-cl-ext=+all,-cl_khr_fp64,-__opencl_c_fp64"),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=fast-honor-pragmas"),
    *("-Wno-duplicate-decl-specifier", "-Werror=return-type", "-fno-caret-diagnostics"),
)
# A call before every load and store, to the hooks in memory.c.
_INSTRUMENTATION = (
    *("-Xclang", "-fsanitize=kernel-address,integer-divide-by-zero"),
    *("-Xclang", "-fsanitize-recover=kernel-address"),
    *("-mllvm", "-asan-instrumentation-with-call-threshold=0", "-mllvm", "-asan-kernel-mem-intrinsic-prefix"),
    *("-mllvm", "-asan-opt-same-temp=0", "-mllvm", "-asan-stack=0", "-mllvm", "-asan-globals=0"),
)
_STRICT = ("-Xclang", "-fsanitize=alignment,array-bounds")
_PROCESSOR = ("-mfma", "-mf16c") if platform.machine() == "x86_64" else ()
_OPTIMISATION = ("-O2", "-fno-vectorize", "-fno-slp-vectorize")  # vectorising costs more time than it saves
_SHADER_FLAGS = (*_OPTIMISATION, *_CODE, *_DIALECT, *_INSTRUMENTATION, *_PROCESSOR)
# Every call is inlined, and exactly the loops of a constant length are unrolled.
_NVPTX_FLAGS = (
    *("-target", "nvptx64-nvidia-cuda", "-march=sm_90", "-Xclang", "-target-feature", "-Xclang", "+ptx80"),
    *("-O3", "-w", "-mllvm", "-inline-threshold=100000", *_DIALECT),
    *("-mllvm", "-unroll-threshold=100000", "-mllvm", "-unroll-runtime=false"),
)
# The cache is keyed on the headers' contents, so their dates must not matter.
_PRECOMPILE = ("-Xclang", "-emit-pch", "-Xclang", "-fno-pch-timestamp", "-Xclang", "-fmodules-embed-all-files")
# `zig cc` spends seconds on building its own libraries the first time that it links. On Linux the linker alone will
# do, and the loader finds libc and libm in the Python process.
_LINK = ("ld.lld", "-shared") if sys.platform == "linux" else ("cc", "-shared")

# clang's names for the address spaces, as include/mtl_host.h assigns them.
_SPACE_NAMES = {
    "__local": "device",
    "__global_host": "threadgroup",
    "__global": "constant",
    "*__private": "*",
    "__private": "thread",
    "__generic ": "",
}


def preprocess(source: str, language: str, include: Sequence[Path]) -> str:
    """Expands macros and includes. Apple's headers are empty here: ours come in after translation."""
    stubs = [_cached(f"stubs/{header.name}", Path.touch) for header in _HEADERS.glob("metal_*")]
    folders = (stubs[0].parent, *include, Path(torch.__file__).with_name("include"))
    text = _zig(
        *("clang", "-E", "-x", "c++", "-undef", "-nostdinc", "-D__METAL__"),
        "-fms-extensions",  # expands macros in pragmas too
        *(f"-D__METAL_VERSION__={language.replace('.', '')}0", *(f"-I{folder}" for folder in folders), "-"),
        text=f'#line 1 "shader"\n{source}',
    )
    return re.sub(r'(?m)^(# \d+ ").*/', r"\1", text)  # folder names must not meet the translator's patterns


def build(translation: str, language: str, strict: bool) -> Path:
    """The shared library for a translated shader."""
    flags = (*_SHADER_FLAGS, *_STRICT * strict, *["-Werror=pre-c++17-compat"] * (language < "4.0"))
    translation = re.sub(
        r"#pragma (?:clang loop|unroll).*", "", translation
    )  # doubles the time to compile, for no gain

    def compile_and_link(library: Path) -> None:
        shader, header = library.with_suffix(".o"), _precompiled(_prelude(translation), flags)
        _zig("clang", *flags, "-include-pch", header, "-x", "clcpp", "-c", "-", "-o", shader, text=translation)
        _zig(*_LINK, "-s", shader, *map(_runtime_object, sorted(_HERE.glob("*.c"))), "-o", library)

    return _cached(f"{_digest(repr((translation, flags)))}.so", compile_and_link)


def build_ptx(translation: str, fast_math: bool) -> Path:
    """A translated shader as PTX for sm_90. It is for counting instructions, and would compute wrong results."""
    flags = (*_NVPTX_FLAGS, *["-cl-fast-relaxed-math"] * fast_math)

    def compile_to(path: Path) -> None:
        header = _precompiled(_prelude(translation), flags)
        _zig("clang", *flags, "-include-pch", header, "-x", "clcpp", "-S", "-", "-o", path, text=translation)

    return _cached(f"{_digest(repr((translation, flags)))}.ptx", compile_to)


def _prelude(translation: str) -> str:
    """<metal_stdlib> with only the swizzles that a shader spells: all 672 would slow each compilation."""
    swizzles = " ".join(
        f"MTL_SWIZZLE({name}, {', '.join(str('xyzwrgba'.index(letter) % 4) for letter in name)})"
        for name in sorted(set(re.findall(r"\.\s*([xyzw]{2,4}|[rgba]{2,4})\b", translation)))
    )
    # Vector operators are functions here, and a pragma reaches only the functions that are defined after it.
    pragma = "#pragma clang fp contract(off)" if re.search(r"fp\s+contract\s*\(\s*off", translation) else ""
    builtins = "#include <mtl_builtins.h>" if "__metal_" in translation else ""
    return f"{pragma}\n#define MTL_SWIZZLES {swizzles}\n#include <metal_stdlib>\n{builtins}\n"


def _precompiled(header: str, flags: Sequence[str]) -> Path:
    """clang compares it with the headers that it was made from, so each checkout has its own."""
    arguments = (*flags, *_PRECOMPILE, "-isystem", str(_HEADERS), "-x", "clcpp", "-S", "-")
    return _cached(
        f"{_digest(repr((header, arguments)))}.pch", lambda path: _zig("clang", *arguments, "-o", path, text=header)
    )


def _runtime_object(source: Path) -> Path:
    def compile_afresh(path: Path) -> None:
        # zig does not check its own cache, and would copy a damaged object from it.
        _zig("cc", "-c", "-O2", "-g0", *_CODE, source, "-o", path, cache=path.parent)

    return _cached(f"{source.stem}.o", compile_afresh)


def _cached(name: str, create: Callable[[Path], object]) -> Path:
    """A file in the cache, created on first use and again if it is damaged. Another process sees all of it or none."""
    path = _cache_folder() / name
    checksum = path.with_name(f"{path.name}.sha256")
    with contextlib.suppress(FileNotFoundError):
        if _checksum(path) == checksum.read_bytes():  # loading a truncated library would kill the process
            return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft, draft_checksum = Path(scratch, path.name), Path(scratch, checksum.name)
        create(draft)
        draft_checksum.write_bytes(_checksum(draft))
        draft_checksum.replace(checksum)
        draft.replace(path)
    return path


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lowbit" / "metal" / _toolchain_digest()


@functools.cache
def _toolchain_digest() -> str:
    files = sorted([*_HERE.glob("*.[ch]"), *_HEADERS.iterdir(), Path(__file__)])
    return _digest(repr([*map(Path.read_bytes, files), sys.platform, platform.machine(), _ZIG.stat().st_size]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _zig(*arguments: str | Path, text: str = "", cache: Path | None = None) -> str:
    zig_cache = str((cache or _cache_folder()) / "zig")
    environment = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": zig_cache, "ZIG_LOCAL_CACHE_DIR": zig_cache}
    done = subprocess.run(
        [_ZIG, *arguments], input=text, capture_output=True, encoding="utf-8", errors="replace", env=environment
    )
    if done.returncode and arguments[0] == "clang" and "error:" in done.stderr:
        spaces = re.compile("|".join(map(re.escape, _SPACE_NAMES)))
        raise SyntaxError(spaces.sub(lambda name: _SPACE_NAMES[name[0]], done.stderr))
    if done.returncode:
        raise RuntimeError(f"`zig {arguments[0]}` failed with status {done.returncode}:\n{done.stderr}")
    return done.stdout
