"""Emits a vision tower's module. Each entry point takes a chunk of patches, so that no call is long."""

from ktiree.modeling.layer_cache import LayerCache, Operands
from ktiree.modeling.mlir import INDEX, Type, Value, tensor
from ktiree.modeling.operators import ModelBuilder, Residual
from ktiree.modeling.vision.layer import PatchWindow
from ktiree.modeling.vision.stages import Stage
from ktiree.modeling.vision.tower import LEARNED_MARKERS, VisionTower


def emit_tower(b: ModelBuilder, tower: VisionTower, output_size: int) -> None:
    """Emits `embed_patches`, `store_N` and `compute_N` for each layer, and each section of each projector."""
    types = _argument_types(tower, output_size)

    b.begin("embed_patches", types)
    x = b.linear(b.read("patches"), "patches")
    if tower.position_table:
        table = b.vector("position_table", b.vector_length("position_table") // tower.hidden_size, tower.hidden_size)
        x = b.add(Residual(x, dense=b.apply("sum_table_rows", table, b.read("table_rows"), b.read("table_weights"))))
    b.write("next_residual", _through(b, tower.before_layers, "", x))
    b.end()

    for index in range(tower.num_layers):
        b.begin(f"store_{index}", types)
        cache = _cache(b, tower, None)
        with b.layer(index):
            tower.layer.store(b, cache, b.read("residual"))
        b.end()

        b.begin(f"compute_{index}", types)
        cache = _cache(b, tower, window := tower.window(index))
        with b.layer(index):
            x = tower.layer.forward(b, cache, b.read("residual"), window)
        b.write("next_residual", x)
        b.end()

    for prefix in tower.projectors:
        for name, stages, inputs, outputs in tower.sections(prefix):
            b.begin(name, {"residual": tensor("f32", None, inputs), "image_rows": tensor("f32", None, outputs)})
            b.write("image_rows", _through(b, stages, prefix, b.read("residual")))
            b.end()

    if tower.has_marker_rows:
        b.begin("marker_rows", types)
        b.write(
            "image_rows", b.take_rows(b.vector("marker_rows", len(LEARNED_MARKERS), output_size), b.read("positions"))
        )
        b.end()


def _argument_types(tower: VisionTower, output_size: int) -> dict[str, Type]:
    return {
        "patches": tensor("f32", None, tower.patch_width),
        "table_rows": tensor("i64", None, None),
        "table_weights": tensor("f32", None, None),
        "residual": tensor("f32", None, tower.hidden_size),
        "places": tensor("i64", None, 2),
        "sequences": tensor("i64", None),
        "positions": tensor("i64", None),
        "lookahead": tensor("i64", None),
        "block_tables": tensor("i64", None, None),
        "pages": tensor("i16", 1, None, tower.layer.kv_heads, None),
        "cache_type": INDEX,
        "next_residual": tensor("f32", None, tower.hidden_size),
        "image_rows": tensor("f32", None, output_size),
    }


def _cache(b: ModelBuilder, tower: VisionTower, window: PatchWindow | None) -> LayerCache:
    addressing: Operands = {"layer": 0, "tables": b.read("block_tables"), "bits": b.read("cache_type")}
    addressing |= {name: b.read(name) for name in ("sequences", "positions")}
    shape, ahead = tower.layer.cache, 0
    if window:  # A sliding window covers the patch and those before it, and the lookahead those after it.
        shape, ahead = shape._replace(window=window.radius + 1), window.radius
    return LayerCache(b, shape, 0, addressing, b.apply("worker_count"), sparse=False, max_lookahead=ahead)


def _through(b: ModelBuilder, stages: tuple[Stage, ...], prefix: str, x: Value) -> Value:
    for stage in stages:
        x = stage.apply(b, prefix, x)
    return x
