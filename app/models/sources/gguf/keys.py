"""What a GGUF file says about its network: by its keys, and by the tensors that it has."""

from typing import Any

from .file import GgufFile


class Keys:
    """The keys that start with the architecture's name, without it."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.architecture

    def __getitem__(self, key: str) -> Any:
        return self.file.require(f"{self.architecture}.{key}")

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.metadata.get(f"{self.architecture}.{key}", default)

    @property
    def layers(self) -> range:
        """Without the last ones, if those predict further tokens."""
        return range(self["block_count"] - self.get("nextn_predict_layers", 0))

    @property
    def head_size(self) -> int:
        usual = self["embedding_length"] // self["attention.head_count"]
        return int(self.get("attention.key_length", usual))

    def each(self, key: str, default: Any = None) -> list[Any]:
        """Every layer's value, of a key that may have one for all."""
        value = self[key] if default is None else self.get(key, default)
        return value[: len(self.layers)] if isinstance(value, list) else [value] * len(self.layers)

    def having(self, name: str) -> list[int]:
        """The layers that have this tensor."""
        return [layer for layer in self.layers if f"blk.{layer}.{name}" in self.file.tensors]

    def has(self, name: str) -> bool:
        return bool(self.having(name))

    def inputs(self, module: str) -> int:
        """How many this module has in the first layer that has it, or else 0."""
        layers = self.having(name := f"{module}.weight")
        return self.file.tensors[f"blk.{layers[0]}.{name}"].shape[-1] if layers else 0
