"""JSON schemas whose instances are short enough for a random model to finish."""

WORD = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": -3, "maximum": 9}


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


SCHEMAS = [
    record(name=WORD, age=DIGIT),
    record(["b"], a={"type": "boolean"}, b={"enum": ["red", "grün", 3, None]}, c=WORD),
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "string", "pattern": "^[A-C]{2}-[0-9]{3}$"},
    {"anyOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=WORD)]},
    record(first={"$ref": "#/$defs/point"}, last={"$ref": "#/$defs/point"}) | {"$defs": {"point": record(x=DIGIT)}},
    record(day={"type": "string", "format": "date"}, note={"type": ["string", "null"], "maxLength": 3}),
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    {"type": "integer", "minimum": 100, "maximum": 100000, "multipleOf": 7},
    record([], next={"$ref": "#"}),
]

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Tells the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city's name.", "maxLength": 12}},
            "required": ["city"],
        },
    },
}
