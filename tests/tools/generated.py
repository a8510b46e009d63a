"""Random schemas, each with a way to draw its values."""

import itertools

KEYS = ["city", "city_name", "Zone", "a", "dry-run", "größe", "max.size", "$top", "name", "type"]
TEXTS = [
    *("Oslo", "", " ", "007", "42", "-1.5", "[1, 2]", "{", "nullable", "None", "é🦩", "it's"),
    *('say "hi" twice', "<b>a</b> & <c", "one\n\ttwo\n", "\nx", "C:\\new\\user", "a, b=c)", "}]"),
]
RULED = [
    ({"maxLength": 8}, ["", "12", "a\nb", "<i>é", "it's"]),
    ({"minLength": 5}, ["12345", "a longer\none"]),
    ({"pattern": r"^\d{3}(-[a-z]+)?$"}, ["007", "123-ab"]),
    ({"pattern": "b/c"}, ["ab/cd", "b/c"]),
    ({"format": "date"}, ["2024-02-29", "1999-12-31"]),
    ({"format": "date-time"}, ["2024-05-01T09:30:00.5+02:00"]),
    ({"format": "email"}, ["a.b+c@example.org"]),
    ({"format": "uri"}, ["https://example.org/a?b=c#d"]),
    ({"format": "uuid"}, ["123e4567-e89b-42d3-a456-426614174000"]),
    ({"format": "ipv6"}, ["::1", "fe80::2:3"]),
    ({"format": "duration"}, ["P1DT2H", "PT5M"]),
]


class Schemas:
    """Each method returns a schema, and a function that draws a value for it."""

    def __init__(self, random, texts=TEXTS, ruled=RULED):
        self.random, self.texts, self.ruled = random, texts, ruled
        self.definitions, self._names = {}, (f"d{n}" for n in itertools.count())

    def parameters(self):
        schema, draw = self.object(depth=2)
        return schema | {"$defs": self.definitions}, draw

    def any(self, depth):
        kinds = [self.text, self.text, self.ruled_text, self.listed, self.number, self.flag]
        nesting = [self.object, self.array, self.union, self.optional, self.referred]
        rare = [self.anything, self.dictionary, self.pair, self.tree, self.tagged, self.merged]
        return self.random.choice(kinds + (nesting * 2 + rare) * bool(depth))(depth - 1)

    def among(self, schema, values):
        return schema, lambda: self.random.choice(values)

    def text(self, _):
        return self.among({"type": "string"}, self.texts)

    def ruled_text(self, _):
        rules, values = self.random.choice(self.ruled)
        return self.among({"type": "string"} | rules, values)

    def listed(self, _):
        values = self.random.sample([*self.texts, 3, None, True, [1, "a"], {"a": 1, "b": None}], 3)
        return self.among({"enum": values}, values)

    def number(self, _):
        if self.random.random() < 0.5:
            return self.among({"type": "integer", "minimum": -3, "maximum": 40}, [-3, 0, 40])
        return self.among({"type": "number"}, [0, -2.5, 1e-07, 1234567])

    def flag(self, _):
        return self.among({"type": "boolean"}, [True, False])

    def anything(self, _):
        return self.among({}, [*self.texts, 1, None, [[], {}], {"k": [False, "it's"], "j": {}}])

    def object(self, depth):
        keys = self.random.sample(KEYS, self.random.randint(0, 5))
        parts = {key: self.any(depth) for key in keys}
        required = [key for key in keys if self.random.random() < 0.4]
        is_open = self.random.random() < 0.2

        def draw():
            chosen = [key for key in keys if key in required or self.random.random() < 0.7]
            members = [(key, parts[key][1]()) for key in chosen] + [("extra", 1)] * is_open
            return dict(self.random.sample(members, len(members)))

        properties = {key: schema for key, (schema, _) in parts.items()}
        more = {"additionalProperties": {"type": "integer"}} if is_open else {}
        return {"type": "object", "properties": properties, "required": required} | more, draw

    def array(self, depth):
        items, draw = self.any(depth)
        least = self.random.randint(0, 2)
        schema = {"type": "array", "items": items, "minItems": least}
        schema |= self.random.choice([{}, {"maxItems": 3}])
        return schema, lambda: [draw() for _ in range(self.random.randint(least, 3))]

    def pair(self, depth):
        (one, first), (other, second) = self.any(depth), self.any(depth)
        schema = {"type": "array", "prefixItems": [one, other], "minItems": 2, "maxItems": 2}
        return schema, lambda: [first(), second()]

    def dictionary(self, depth):
        values, draw = self.any(depth)
        rule = self.random.choice(
            [{"additionalProperties": values}, {"patternProperties": {"^k": values}}]
        )
        return {"type": "object", "maxProperties": 2} | rule, lambda: {"k2": draw(), "k1": draw()}

    def union(self, depth):
        schemas, draws = zip(self.any(depth), self.any(depth), strict=True)
        return {"anyOf": list(schemas)}, lambda: self.random.choice(draws)()

    def optional(self, depth):
        schema, draw = self.any(depth)
        if isinstance(schema.get("type"), str) and self.random.random() < 0.5:
            schema |= {"type": [schema["type"], "null"]}
        else:
            schema = {"anyOf": [schema, {"type": "null"}], "default": None}
        return schema, lambda: draw() if self.random.random() < 0.7 else None

    def referred(self, depth):
        name = next(self._names)
        self.definitions[name], draw = self.any(depth)
        reference = {"$ref": f"#/$defs/{name}"}
        return self.random.choice([reference, {"allOf": [reference], "title": "A"}]), draw

    def tree(self, _):
        reference = {"$ref": "#/$defs/tree"}
        below = {"type": "array", "items": reference}
        self.definitions["tree"] = {"properties": {"id": {"type": "integer"}, "below": below}}
        return self.among(reference, [{}, {"below": [{"below": [], "id": 2}], "id": 1}])

    def tagged(self, depth):
        values, draw = self.any(depth)
        cat, dog = (
            {"properties": {"kind": {"const": kind}, kind: values}, "required": ["kind"]}
            for kind in ("cat", "dog")
        )
        return {"oneOf": [cat, dog]}, lambda: {"dog": draw(), "kind": "dog"}

    def merged(self, depth):
        (one, first), (other, second) = self.any(depth), self.any(depth)
        parts = [{"properties": {"x": one}}, {"properties": {"y": other}, "required": ["y"]}]
        return {"allOf": parts}, lambda: {"y": second(), "x": first()}
