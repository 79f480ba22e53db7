"""How the parts of a layer read the residual, which may be several streams that follow each other in a row."""

from typing import NamedTuple

from ktiree.modeling.mixer_specs import RmsNorm
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, Update
from ktiree.modeling.spec import GatedStreams, HyperConnections, NgramEmbedding, Streams
from ktiree.modeling.step import Step
from ktiree.tables.layouts import PADDING


class Branch(NamedTuple):
    residual: Value
    input: Value  # It is normalized.
    shares: Value | None  # What each stream will take of the part's result.


def as_streams(b: ModelBuilder, spec: Streams | None, x: Value) -> Value:
    if spec is None:
        return x
    rows = b.apply("join_heads", b.apply("repeat_streams", x, spec.count))
    return b.with_shape(rows, x.shape[0], spec.count * b.hidden)


def branch_off(b: ModelBuilder, spec: Streams | None, x: Value, update: Update, part: str, norm: RmsNorm) -> Branch:
    """Applies the update, and prepares for the `part` "attention", "ffn" or "final"."""
    match spec:
        case None:
            return Branch(*b.add_and_norm(x, update, f"{part}_norm", norm), None)
        case HyperConnections():
            return _hyper_connection(b, spec, b.add(x, update), part, norm)
        case GatedStreams():
            return _gated_mean(b, spec, b.add(x, update), part, norm)


def add_ngrams(b: ModelBuilder, spec: NgramEmbedding, count: int, x: Value, step: Step, index: int) -> Value:
    hashing = (b.integers(f"ngram_{role}") for role in ("multipliers", "head_sizes", "head_starts"))
    rows = step.recur(index, "ngram_tokens", "hash_ngrams", b.read("tokens"), *hashing, spec.end_token)
    heads = b.apply("ngram_rows", rows, b.read("ngram_codes"), b.read("ngram_scales"), spec.head_dim, 1.0)
    embedded = _by_token(b, heads, x, spec.heads, spec.head_dim)
    queries = b.heads(_normed(b, x, count, "ngram_query_norm", spec.norm), count)
    keys = b.heads(_normed(b, b.linear(embedded, "ngram_key"), count, "ngram_key_norm", spec.norm), count)
    shares = b.apply("ngram_shares", queries.values, keys.values, b.hidden**-0.5)
    values = b.add(b.filled(x, count * b.hidden), Update(shares=shares, dense=b.linear(embedded, "ngram_value")))
    normed = _normed(b, values, count, "ngram_value_norm", spec.norm)
    only_values = 0, 0, count * b.hidden // PADDING, PADDING  # As heads of a delta net.
    convolved = step.recur(index, "ngram_values", "convolve", normed, b.vector("ngram_convolution"), *only_values)
    return b.add(b.add(x, Update(dense=values)), Update(dense=convolved))


def _hyper_connection(b: ModelBuilder, spec: HyperConnections, x: Value, part: str, norm: RmsNorm) -> Branch:
    def normed_sum(weights: Value) -> Value:
        return b.rms_norm(_weighted_sum(b, x, weights, spec.count), f"{part}_norm", norm)

    if part == "final" and spec.ends_with_mean:
        return Branch(x, normed_sum(b.filled(x, spec.count, 1 / spec.count)), None)
    parameters = b.vector(f"{part}_streams"), b.vector(f"{part}_stream_bases")
    inputs, shares, mixing = b.call("weigh_streams", x, *parameters, spec.count, spec.rounds, norm.epsilon, spec.least)
    return Branch(b.convert(b.apply("mix_streams", x, mixing, spec.count), x.type), normed_sum(inputs), shares)


def _gated_mean(b: ModelBuilder, spec: GatedStreams, x: Value, part: str, norm: RmsNorm) -> Branch:
    count = spec.count
    normed = b.also_encoded(_normed(b, x, count, f"{part}_norm", norm), f"{part}_stream_down")
    narrow = b.apply("silu_of_mean", b.linear(normed, f"{part}_stream_down"), float(count))
    gates = b.linear(b.with_shape(narrow, None, spec.rank), f"{part}_stream_up")
    mean = _weighted_sum(b, b.gated(normed, gates, b.hidden, reader=None), b.filled(x, count, 1 / count), count)
    if part == "final":
        return Branch(x, mean, None)
    shares = b.apply("share_of_mean", b.linear(normed, f"{part}_stream_shares"), float(count))
    reader = "up" if part == "ffn" and b.has("up") else "output"  # A staged module has no routed experts.
    return Branch(x, b.also_encoded(mean, reader), shares)


def _weighted_sum(b: ModelBuilder, x: Value, weights: Value, count: int) -> Value:
    return b.with_shape(b.apply("mix_streams", x, weights, count), x.shape[0], b.hidden)


def _normed(b: ModelBuilder, x: Value, count: int, role: str, norm: RmsNorm) -> Value:
    """Each stream by itself, and with its own weights."""
    streams = b.apply("join_outer_axes", b.heads(x, count).values)
    units = _by_token(b, b.apply("rms_norm", streams, b.filled_vector(b.hidden, 1.0), norm.epsilon), x, count, b.hidden)
    return b.convert(b.apply("scale_columns", units, b.vector(role)), x.type)


def _by_token(b: ModelBuilder, rows: Value, x: Value, count: int, channels: int) -> Value:
    """Joins the `count` rows that each token of `x` has."""
    joined = b.apply("join_heads", b.apply("split_outer_axis", rows, b.size(x, 0), count))
    return b.with_shape(joined, None, count * channels)
