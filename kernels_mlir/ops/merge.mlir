{% import "ops/macros.mlir" as m %}
// Adds the shards' results in order. Each has at least %T rows, so that all of them are aligned.
util.func private @merge(%parts: !heads, %T: index, %H: index) -> !rows {
  {{ m.filled("%start", "0.0", "f32", "!rows", "%T, %H") }}
  {{ m.sizes("%parts", "!heads", "N") }}
  %used = tensor.extract_slice %parts[0, 0, 0] [%N, %T, %H] [1, 1, 1] : !heads to !heads
  %sum = linalg.generic {{ loops("nth->th") }} ins(%used : !heads) outs(%start : !rows) {{ m.tiled([4, 1024], [1, 32], [1]) }} {
  ^bb0(%part: f32, %so_far: f32):
    %next = arith.addf %so_far, %part : f32
    linalg.yield %next : f32
  } -> !rows
  util.return %sum : !rows
}
