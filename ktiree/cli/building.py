"""`ktiree compile`, `bundle` and `verify`: build ahead of time, to run on another machine."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from ktiree.cli.options import DraftHead, ModelName, Revision, Threads, Weights
from ktiree.cli.terminal import show
from ktiree.errors import ArgumentError
from ktiree.utils.progress import note, progress_bar

Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")]
Targets = Annotated[
    list[str] | None,
    typer.Option(
        "--target", metavar="NAME...", help="Targets of any architecture.", show_default="the best for the CPU"
    ),
]
Cpu = Annotated[str | None, typer.Option(help="An LLVM CPU name to tune for, such as znver4, or native.")]


def compile(
    output: Output,
    source: Annotated[
        Path | None, typer.Argument(help="An operator in StableHLO or linalg, or a folder of kept sources.")
    ] = None,
    microkernels: Annotated[
        Path | None, typer.Option(help="A C file with microkernels that the operator calls.")
    ] = None,
    targets: Targets = None,
    cpu: Cpu = None,
    formats: Annotated[
        list[str] | None, typer.Option("--format", help="A weight format for the operator.", show_default="all")
    ] = None,
    keep_sources: Annotated[
        bool, typer.Option("--keep-sources", help="Also write the C, and each module's MLIR and assembly.")
    ] = False,
) -> None:
    """Compile your own operator, for Operator.load. Or compile ktiree's, to be loaded with KTIREE_MODULES."""
    from ktiree.compiler.bitcode import has_clang
    from ktiree.compiler.module_folder import compile_into, kept_targets
    from ktiree.compiler.operator_folder import write_operator
    from ktiree.compiler.source import read_operator_source
    from ktiree.compiler.tuning import targets_to_compile
    from ktiree.compiler.user_operator import checked_formats

    is_operator = source is not None and not source.is_dir()
    if (formats or microkernels) and not is_operator:
        option = "--format" if formats else "--microkernels"
        raise ArgumentError(f"{option} is for an operator of your own; name its file")
    if source and not is_operator:
        chosen = kept_targets(source, targets or [], cpu)
    else:
        chosen = targets_to_compile(targets or [], cpu)
    if cpu and not has_clang():
        note("note: to tune the microkernels' C too, first run: pip install ziglang")
    with progress_bar("Compiling", shown=True, in_bytes=False):
        if is_operator:
            code = read_operator_source(source, microkernels)
            write_operator(output, code, checked_formats(formats or None), chosen, keep_sources=keep_sources)
            loading = f"call ktiree.Operator.load({str(output)!r})"
        else:
            compile_into(output, chosen, keep_sources=keep_sources, edited=source)
            loading = f"set KTIREE_MODULES={output.absolute()}"
    show(f"Compiled {', '.join(target.label for target in chosen)}. To load them, {loading}")


def bundle(
    model: ModelName,
    output: Output,
    weights: Weights = None,
    revision: Revision = None,
    draft_head: DraftHead = None,
    targets: Targets = None,
    cpu: Cpu = None,
    threads: Threads = None,
    sparse: Annotated[bool, typer.Option("--sparse", help="Add the modules for sparse attention.")] = False,
    expert_group: Annotated[
        bool, typer.Option("--expert-group", help="Add the modules for an ExpertGroup, which spans several hosts.")
    ] = False,
) -> None:
    """Pack and compile a model into a folder that runs with no compiler. Run it again to resume."""
    from ktiree.bundles.origins import find_source
    from ktiree.bundles.writer import write_bundle
    from ktiree.compiler.tuning import targets_to_compile
    from ktiree.modeling.program import Build
    from ktiree.runtime.runtime import Runtime, execution_of

    chosen = targets_to_compile(targets or [], cpu)
    source = find_source(model, weights, execution_of(Runtime(threads=threads)), revision, draft_head, output)
    if expert_group:
        source.contents.model.require_separable_experts()
    staged = (False, True) if expert_group and source.contents.model.moe_layers else (False,)
    builds = [Build(*each) for each in itertools.product(chosen, staged, (False, True) if sparse else (False,))]
    builds += [Build(target, vision=True) for target in chosen if source.contents.model.vision]
    show(f"Bundled {write_bundle(source, output, builds, progress=True)}.")


def verify(folder: Annotated[Path, typer.Argument(help="A bundle.")]) -> None:
    """Check every byte of a bundle, and load the modules that this CPU runs."""
    from ktiree.bundles.modules import ModuleWeights, bundled_targets, stored_module
    from ktiree.bundles.reader import find_bundle
    from ktiree.modeling.program import Build
    from ktiree.runtime.runtime import execution_of

    if not (found := find_bundle(folder)):
        raise ArgumentError(f"{folder} is not a bundle: it has no manifest.json and weights.irpa")
    found.verify(progress=True)
    found.vocabulary()
    usable, execution = bundled_targets(found), execution_of(None)
    for target in usable:
        for build in (Build(target, *each) for each in itertools.product((False, True), repeat=3)):
            if build.name in found.manifest.modules:
                stored_module(found, build, ModuleWeights(found.parameters(execution, build)), execution)
    show(f"Intact: {found}. This CPU runs {usable[0].label if usable else 'none of them'}.")
