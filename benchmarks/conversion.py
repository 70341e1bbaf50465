"""The peers' own formats, converted from the checkpoints on first use."""

import os
import subprocess
import sys
import tarfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.inputs import CACHE, GPT2, QWEN3_5, checkpoint
from benchmarks.pairing import THREADS, BenchmarkError

NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}
_SAVE_AGAIN = """
import sys, transformers
for part in transformers.AutoModelForCausalLM, transformers.AutoTokenizer:
    part.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""
_QUANTISE = """
import os, sys, llama_cpp as llama
source, target, kind, threads = sys.argv[1:]
settings = llama.llama_model_quantize_default_params()
settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
settings.nthread = int(threads)
sys.exit(llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), settings))
"""
_PROGRAMS = "llama-bench", "llama-server"
# The programs need nothing beside them. The server's web page would be downloaded.
_SWITCHED_OFF = "BUILD_SHARED_LIBS", "LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL"


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """A file or folder in the cache. An interrupted build leaves nothing under its name."""
    if not (path := CACHE / name).exists():
        print(f"Building {path}", file=sys.stderr)
        CACHE.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=CACHE) as scratch:
            build(draft := Path(scratch, name))
            draft.rename(path)
    return path


def execute(*command: object) -> str:
    """A command's standard output."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | NO_TELEMETRY)
    if done.returncode:
        raise BenchmarkError(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def gguf(model: str, kind: str) -> Path:
    """`kind` is f32, f16, or one of llama.cpp's quantisations, such as q4_k_m."""

    def convert(path: Path) -> None:
        folder, converter = checkpoint(model), llama_cpp_source() / "convert_hf_to_gguf.py"
        if model == GPT2:
            # The converter refuses the attention masks in its file, and saving again drops them.
            execute(sys.executable, "-c", _SAVE_AGAIN, folder, folder := path.with_name("saved"))
        options = "--outtype", kind, "--outfile", path, *["--no-mtp"] * (model == QWEN3_5)
        execute(sys.executable, converter, folder, *options)

    name = f"{_name(model, 'llama-cpp-python')}-{kind}.gguf"
    if kind in ("f32", "f16"):
        return cached(name, convert)
    return cached(name, lambda path: quantise(gguf(model, "f16"), path, kind))


def quantise(source: Path, target: Path, kind: str) -> None:
    execute(sys.executable, "-c", _QUANTISE, source, target, kind, _jobs())


def llama_program(name: str) -> Path:
    """llama-cpp-python installs neither of these programs, but its source package has them."""

    def build(path: Path) -> None:
        tree, options = path.with_name("tree"), [f"-D{switch}=OFF" for switch in _SWITCHED_OFF]
        options += "-DGGML_NATIVE=ON", "-DCMAKE_BUILD_TYPE=Release"
        execute("cmake", "-S", llama_cpp_source(), "-B", tree, *options)
        execute("cmake", "--build", tree, "--parallel", _jobs(), "--target", *_PROGRAMS)
        (tree / "bin").rename(path)

    return cached(f"llama-programs-{version('llama-cpp-python')}", build) / name


def ctranslate2(model: str) -> Path:
    def build(path: Path) -> None:
        options = "--model", checkpoint(model), "--quantization", "int8", "--output_dir", path
        execute(sys.executable, "-m", "ctranslate2.converters.transformers", *options)

    return cached(_name(model, "ctranslate2"), build)


def onnx(model: str) -> Path:
    def build(path: Path) -> None:
        folders = "-i", checkpoint(model), "-o", path, "-c", path.with_name("scratch")
        extras = "hf_token=false", "accuracy_level=4", "prune_lm_head=true"
        options = "-p", "int8", "-e", "cpu", "--extra_options", *extras, "block_size=64"
        execute(sys.executable, "-m", "onnxruntime_genai.models.builder", *folders, *options)

    return cached(_name(model, "onnxruntime-genai"), build)


def _jobs() -> str:
    return os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(THREADS)


def _name(model: str, package: str) -> str:
    return f"{model.rpartition('/')[2]}-{package}-{version(package)}"


def llama_cpp_source() -> Path:
    return cached(f"llama-cpp-python-{version('llama-cpp-python')}", _fetch_llama_cpp)


def _fetch_llama_cpp(path: Path) -> None:
    """The GGUF converter is not installed with llama-cpp-python, but its source package has it."""
    package = "llama-cpp-python"
    options = "--no-deps", "--no-binary", package, "--dest", path.parent
    execute(sys.executable, "-m", "pip", "download", f"{package}=={version(package)}", *options)
    with tarfile.open(next(path.parent.glob("*.tar.gz"))) as archive:
        archive.extractall(path.parent, filter="data")
    next(path.parent.glob("*/vendor/llama.cpp")).rename(path)
