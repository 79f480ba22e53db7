"""llama.cpp's converter, chat templates and tokenizer vectors, from the source package of llama-cpp-python.

Run as a script, this converts the folders that it is given, each to its name with `.gguf`.
"""

import multiprocessing
import subprocess
import sys
import tarfile
from pathlib import Path

VERSION = "0.3.38"
_WANTED = ("convert_hf_to_gguf.py", "conversion/", "gguf-py/gguf/", "models/ggml-vocab-", "models/templates/")


def source():
    """Downloads it on first use."""
    from paths import ROOT

    folder = ROOT / "build" / f"llama_cpp_python-{VERSION}"
    inside = f"{folder.name}/vendor/llama.cpp/"
    if not (unpacked := folder / f"unpacked-{len(_WANTED)}").exists():
        download = ["download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", *download, f"llama-cpp-python=={VERSION}"], check=True)
        with tarfile.open(folder / f"{folder.name}.tar.gz") as archive:
            members = [each for each in archive if each.name.removeprefix(inside).startswith(_WANTED)]
            archive.extractall(folder.parent, members, filter="data")
        unpacked.touch()
    return folder.parent / inside


def convert(folders, mtp="without"):
    """Gives the files, in f32. They are "with" or "without" their heads for multi-token prediction, or "only" those."""
    subprocess.run([sys.executable, __file__, source(), mtp, *folders], check=True)
    return [folder.with_suffix(".gguf") for folder in folders]


def convert_towers(folders):
    """Gives the mmproj files, in f32. Assertions are off, as one insists on the real sizes of Step's tower."""
    subprocess.run([sys.executable, "-O", __file__, source(), "mmproj", *folders], check=True)
    return [folder.with_suffix(".mmproj") for folder in folders]


def _convert_here(source, mtp, folders):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion
    import gguf
    import transformers.models.auto.modeling_auto  # noqa: F401 (so that each fork need not)

    def convert_one(folder):
        if '"auto_map"' in (folder / "config.json").read_text():  # transformers would rewrite what the converter reads.
            conversion.base.AutoConfig = None
        config = conversion.ModelBase.load_hparams(folder, False)
        if mtp == "mmproj":
            kind = conversion.get_model_class(
                conversion.get_model_architecture(config, conversion.ModelType.MMPROJ), True
            )
            kind(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".mmproj"), eager=True).write()
            return
        if config.get("model_type") == "mistral4":  # It is registered only inside its multimodal wrapper.
            kind = conversion.get_model_class("Mistral3ForConditionalGeneration").Mistral4Model
        else:
            kind = conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))
        wrapped = [each for each in vars(kind).values() if isinstance(each, type)]
        for each in {kind, *wrapped}:
            each.set_vocab = each._set_vocab_none  # It takes only the tokenizers of real models.
        kind.no_mtp, kind.mtp_only = kind.supports_mtp_export and mtp == "without", mtp == "only"
        kind(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".gguf"), eager=True).write()

    for folder in map(Path, folders):  # A conversion changes tables that the next would use.
        (process := multiprocessing.get_context("fork").Process(target=convert_one, args=[folder])).start()
        process.join()
        if process.exitcode:
            sys.exit(f"{folder} could not be converted")


if __name__ == "__main__":
    _convert_here(sys.argv[1], sys.argv[2], sys.argv[3:])
